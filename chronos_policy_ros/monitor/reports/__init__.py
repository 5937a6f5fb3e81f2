"""HTML reports of runs, datasets and training."""
