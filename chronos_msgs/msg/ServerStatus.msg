# The server's own monotonic clock. The executor echoes it.
int64 sent_ns
string model
string backend
# The injected timing condition, or "none".
string timing
int64 max_start_delay_ns
# Each of these prevents a start.
string[] problems
# This one also ends a run.
string timing_problem
# Why the policy could not answer. It prevents a start, and ends a run.
string failure
# The highest ExecutorStatus.speed that it can keep up with. 0 if it plays only as demonstrated.
float64 top_speed
# Where the model's takes began, in the form of Home.srv. Empty if that is not known.
float64[] home
