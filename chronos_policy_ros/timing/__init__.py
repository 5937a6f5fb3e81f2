"""Sample history, sample selection, latency and clocks. Nothing here reads a clock."""
