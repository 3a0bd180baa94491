"""Tests wait for conditions, never for fixed times."""

import time


def wait_for(condition, what="the condition", timeout=60):
    """Poll until `condition` returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return value
