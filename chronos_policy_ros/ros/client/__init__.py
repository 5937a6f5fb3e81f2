"""Clients of a running stack: service calls, keyboard control and telemetry."""
