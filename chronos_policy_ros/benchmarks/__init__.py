"""Speed benchmarks. Nothing that runs on a robot imports this."""

from chronos_policy_ros.triton_preload import preload_triton

preload_triton()
