"""The long-running agent: its start, its settings and its stream to the collector."""
