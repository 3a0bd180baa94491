"""`apufleet up`: a collector and an agent that watch this machine for one user."""
