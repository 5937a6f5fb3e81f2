# What the model was given for one request, for the flight recorder.
uint32 run
int64 request_ns
int64 first_action_ns
# Only samples that no earlier request of the run was given. Forces are tared.
Samples[] samples
float32[] noise
# Real-Time Chunking: normalized actions, and one weight for each. Otherwise empty.
float32[] prefix
float32[] prefix_weights
# The model's clock runs this many times as fast as the times above.
float64 speed
