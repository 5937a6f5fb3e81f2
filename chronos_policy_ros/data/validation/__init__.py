"""Checks of recorded topics and episodes for `chronos inspect`."""
