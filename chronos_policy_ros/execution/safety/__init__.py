"""Monitors that terminate a run, and the retraction that follows."""
