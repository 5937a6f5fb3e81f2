"""Bags, episodes, labels and calibration. Nothing here needs a ROS installation."""
