"""Whose fault an exception is. Only the computation under test can fail a stack.

This imports no torch, since it must also explain why torch could not be imported.
"""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from apufleet_checks.cases import Failure, Skip, Untestable

# How torch says that it has no such op for a type or a device. A kernel that was left out of a
# build ("no kernel image", "invalid device function") is a broken install, and is not listed.
_UNIMPLEMENTED = re.compile(
    r"not implemented for '\w+'"
    r"|Could not run '[\w:.]+' with arguments from the '\w+' backend"
    r"|is not currently implemented for the \w+ device"
)


class Unimplemented(Skip):
    """This torch has no such op for the type or the device."""


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}"


def is_out_of_memory(error: Exception) -> bool:
    by_name = type(error).__name__ in ("OutOfMemoryError", "MemoryError")
    return by_name or "DefaultCPUAllocator: can't allocate" in str(error)


def is_unimplemented(error: Exception) -> bool:
    return bool(_UNIMPLEMENTED.search(str(error)))


def is_ours(error: Exception) -> bool:
    """Whether it is a slip in apufleet's code, such as a name that this Python lacks.

    A kernel or a GPU library raises RuntimeError, and has no frame of its own. Any other exception
    belongs to the innermost code that is not the standard library's.
    """
    if isinstance(error, RuntimeError):
        return False
    frames = traceback.walk_tb(error.__traceback__)
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
    foreign = [name for name in packages if name not in sys.stdlib_module_names]
    return foreign[-1:] == ["apufleet_checks"]


@contextmanager
def not_under_test(what: str) -> Iterator[None]:
    """Make an exception in this work an error, not a failure. It must not touch the device."""
    try:
        yield
    except (Failure, Skip, Untestable):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise Untestable(f"not tested, since {what} raised {summary(error)}") from error


@contextmanager
def skipping_unimplemented(refusals: str = "") -> Iterator[None]:
    """Make a Skip of an op that torch lacks. `refusals` matches an op's own ways of saying so."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        for line in str(error).splitlines():
            if _UNIMPLEMENTED.search(line) or (refusals and re.search(refusals, line)):
                # Torch goes on to list every back end that it has.
                words = line.partition(". This could be")[0]
                raise Unimplemented(f"torch declines: {words}") from None
        raise
