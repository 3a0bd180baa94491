"""The faults that the demo plants in a simulated host's torch, under the unmodified checks.

A copy of this file is that host's sitecustomize.py. The file "fault" beside it names the fault.
"""

import importlib.util
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

SLOW, WRONG = "slow", "wrong"
# The one benchmark case that gets a baseline, and the shape of its product.
PACED_CASE, _PACED_SHAPE = "matmul/fp32/128", (128, 128)
# A CPU that several hosts share is too noisy to judge by, so that product takes a set time.
_USUAL_SECONDS, _SLOW_SECONDS = 0.03, 0.06


def after_import(name: str, action: Callable[[Any], None]) -> None:
    """Call `action` with a module once it has been imported, which may be never."""

    class Finder:
        def find_spec(self, wanted: str, *_: Any) -> Any:
            if wanted != name:
                return None
            sys.meta_path.remove(self)
            spec: Any = importlib.util.find_spec(name)
            load = spec.loader.exec_module

            def load_and_act(module: Any) -> None:
                load(module)
                action(module)

            spec.loader.exec_module = load_and_act
            return spec

    sys.meta_path.insert(0, Finder())


def _plant(torch: Any) -> None:
    fault, real = Path(__file__).with_name("fault").read_text(), torch.mm

    def mm(a: Any, b: Any, **options: Any) -> Any:
        end = time.monotonic() + (_SLOW_SECONDS if fault == SLOW else _USUAL_SECONDS)
        if fault == WRONG and a.dtype == torch.bfloat16 and a.shape[1] % 8:
            # As a kernel does that mishandles the ragged edge of its last tile.
            a, b = a[:, :-1], b[:-1]
        product = real(a, b, **options)
        if "out" in options and (a.dtype, a.shape) == (torch.float32, _PACED_SHAPE):
            time.sleep(max(end - time.monotonic(), 0))
        return product

    torch.mm = mm


if __name__ == "sitecustomize":
    after_import("torch", _plant)
