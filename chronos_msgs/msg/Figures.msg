# Plain numbers for rqt_plot and PlotJuggler: medians over the latest requests.
float64 estimated_ms
float64 latency_ms
float64 sensor_ms
float64 inference_ms
float64 transport_ms
float64 executor_ms
float64 controller_ms
float64 plan_left_ms
float64 seam
