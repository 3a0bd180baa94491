"""Judging a computation on a device against float64 on the CPU."""
