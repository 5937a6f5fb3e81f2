"""Decoding of bags into samples and commands, and the disk cache of the results."""
