"""Recording, reading, analysis and replay of run logs."""
