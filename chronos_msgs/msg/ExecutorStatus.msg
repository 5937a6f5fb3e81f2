int64 time_ns
# Changes at every start, hand-over and stop. Only chunks that name it are followed.
uint32 run
int64 run_start_ns
# shadow, running, stopping or hold
string state
# Why the last run ended: a code, and a sentence.
string reason
string message
uint32 clock_steps
# The latest ServerStatus.sent_ns, and when it came.
int64 echo_ns
int64 echo_received_ns
float64 plan_left_ms
# The latest hand-over between chunks, in mm, or in mrad for joints.
float64 seam
# Totals for the run: the time that limits have cost, and the time without a plan.
float64 limited_ms
float64 starved_ms
uint32 stale_actions
# The longest that a tick was late since the last status.
float64 late_ms
# Who drives, or drove last: policy, operator or home.
string driver
# How many times as fast as demonstrated the policy plays. 0 in a run without the policy.
float64 speed
# How far limits have delayed the targets behind their schedule at present.
float64 lag_ms
# The limit that has cost the run the most time, as ARM.limits.KEY. Empty if none has.
string limited_by
