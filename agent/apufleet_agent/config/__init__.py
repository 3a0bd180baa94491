"""What the agent's config file and its installation provide to jobs."""
