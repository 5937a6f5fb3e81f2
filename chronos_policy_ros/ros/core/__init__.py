"""The rclpy layer: node handle, subscriptions, services, QoS and parameters."""
