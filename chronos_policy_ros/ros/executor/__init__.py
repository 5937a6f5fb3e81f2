"""The ROS inputs, outputs and services of the executor node."""
