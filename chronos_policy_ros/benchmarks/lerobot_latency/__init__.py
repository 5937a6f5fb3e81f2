"""The closed-loop latency benchmark against LeRobot's policy server."""
