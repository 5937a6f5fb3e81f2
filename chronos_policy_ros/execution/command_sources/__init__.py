"""The sources of the commanded path: policy, teleoperation and homing."""
