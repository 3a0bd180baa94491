"""Turns a failure into a short script that needs only torch, for a report to upstream."""

# Among the caught calls: the variables that the program had set, which are read before torch is.
VARIABLES = "variables.json"
