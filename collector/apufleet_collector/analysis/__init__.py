"""The statistics and rules behind findings and comparisons, as pure functions."""
