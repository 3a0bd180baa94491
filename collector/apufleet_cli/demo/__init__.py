"""`apufleet demo`: a collector and a small fleet on this machine, for as long as it runs."""
