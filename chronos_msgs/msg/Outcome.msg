# How a simulated episode ended.
int64 seed
bool success
bool picked
string reason
float64 speed_m_per_s
# Simulated time over wall time since the reset.
float64 real_time_factor
# Simulated time since the reset.
float64 duration_s
