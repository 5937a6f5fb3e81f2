"""Readers and writers of rosbag files that do not need ROS."""
