"""Whether the host is free: observations, the pure functions that judge them, and the monitor."""
