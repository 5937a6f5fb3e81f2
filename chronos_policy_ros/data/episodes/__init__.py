"""Decoded episodes: time series, action labels and episode selection."""
