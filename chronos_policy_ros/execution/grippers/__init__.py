"""One adapter for each gripper type, listed in `registry.py`."""
