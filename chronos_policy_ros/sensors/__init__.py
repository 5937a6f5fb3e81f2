"""Decoding of sensor messages into samples, for both live data and bags."""
