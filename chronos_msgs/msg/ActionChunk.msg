# One prediction. The request time names it.
uint32 run
int64 request_ns
int64 answered_ns
int64 first_action_ns
int64 period_ns
uint32 horizon
# One row per action: each arm's absolute pose (xyz, xyzw) or joints, then its gripper's width.
float64[] actions
# For each arm and then its gripper, how long before an action's time it must be commanded.
int64[] leads_ns
# Ignore first_action_ns and play from the arrival, as an index policy may.
bool from_arrival
bool blend
# The latency that the server expected.
int64 estimate_ns
# Each input's newest sample: when it was captured, and when it reached the history.
string[] streams
int64[] capture_ns
int64[] arrival_ns
