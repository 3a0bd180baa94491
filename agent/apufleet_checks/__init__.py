"""Checks and benchmarks, run inside the user's own torch.

The agent sends this package's source to the worker, so it may use only the standard library of
Python 3.10 and torch 2.4, and no data files.
"""
