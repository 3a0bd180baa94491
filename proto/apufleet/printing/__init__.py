"""Results for people and for programs, shared by `apufleet` and `apufleet-agent run`."""
