"""Faults that upstream knows of, and that every host with the same stack has."""
