"""From chunks to limited targets: interpolation, time scaling, limiting and compliance."""
