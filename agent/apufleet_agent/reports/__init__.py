"""What the agent keeps on disk until the collector has it."""
