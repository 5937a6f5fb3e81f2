"""Transport, introspection, launching and the nodes. The only package that imports rclpy."""
