"""Time-aware diffusion policies on ROS 2 arms."""
