"""The stacks under test, and the worker processes that run in them."""
