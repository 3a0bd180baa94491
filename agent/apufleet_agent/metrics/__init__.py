"""The agent's Prometheus metrics. What was not measured has no series."""
