"""Queries of the ROS graph and of controller managers."""
