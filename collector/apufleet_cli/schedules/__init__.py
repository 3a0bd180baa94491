"""`apufleet schedules`, and the file that declares them."""
