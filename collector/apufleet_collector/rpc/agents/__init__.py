"""The stream between the collector and each agent."""
