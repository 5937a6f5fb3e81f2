"""Convert other dataset formats to rosbag episodes, and rosbag episodes to LeRobot."""
