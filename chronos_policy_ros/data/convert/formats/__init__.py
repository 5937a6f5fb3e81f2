"""Readers of external dataset formats."""
