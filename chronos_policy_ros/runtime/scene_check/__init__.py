"""Comparison of live camera images with reference images from training."""
