"""One adapter for each controller preset, listed in `registry.py`."""
