"""Reproduction of the paper's experiments and tables."""

from chronos_policy_ros.triton_preload import preload_triton

preload_triton()
