"""Adapters for external policies: Python classes, LeRobot checkpoints and openpi servers."""
