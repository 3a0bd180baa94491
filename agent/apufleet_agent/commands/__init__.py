"""The commands of `apufleet-agent`. Each imports what it needs only once it runs."""
