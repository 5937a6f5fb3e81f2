"""Inference of the robot's state and action schema from a dataset's columns."""
