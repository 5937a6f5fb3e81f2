# What was sent to one arm's controller and what was measured: rows of poses or joint positions.
string arm
bool cartesian
int64 run_start_ns
int64[] sent_ns
float64[] targets
# The gripper's latest command at each of those times, or NaN.
float64[] widths
int64[] capture_ns
float64[] measured
# Who chose each target: 1 the policy, 2 the operator, 3 homing. 0 is nobody, as while braking.
uint8[] drivers
