"""Pure rules that the agent and the collector must apply alike."""
