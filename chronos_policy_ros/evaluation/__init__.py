"""Policy rollouts on a simulated clock. Nothing that runs on a robot imports this."""
