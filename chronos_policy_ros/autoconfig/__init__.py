"""Robot file generation for `chronos init`."""
