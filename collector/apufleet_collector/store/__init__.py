"""The database. Its functions are synchronous and take a connection and, where needed, the time."""
