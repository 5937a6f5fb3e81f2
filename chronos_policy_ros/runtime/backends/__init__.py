"""Inference back ends that do not need torch."""
