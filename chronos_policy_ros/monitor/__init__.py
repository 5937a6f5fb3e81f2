"""Live telemetry, run logs and HTML reports."""
