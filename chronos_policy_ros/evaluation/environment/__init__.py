"""A user's Gymnasium environment, in place of a robot."""
