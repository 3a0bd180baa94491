"""Holds, by which a user or a scheduler keeps jobs off the host."""
