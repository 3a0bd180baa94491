"""Checks each operator that a user's own program calls against float64."""
