"""The database itself: its schema, connections and plumbing, with no subject's rules."""
