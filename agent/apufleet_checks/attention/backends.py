"""Choosing among SDPA's back ends, and learning which one ran or why none would."""

import contextlib
import inspect
import os
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import attention, functional
from torch.utils._python_dispatch import TorchDispatchMode

from apufleet_checks.cases import Skip

FUSED = ("flash", "efficient", "cudnn")

_MEMBERS = {
    "flash": attention.SDPBackend.FLASH_ATTENTION,
    "efficient": attention.SDPBackend.EFFICIENT_ATTENTION,
    "math": attention.SDPBackend.MATH,
    "cudnn": attention.SDPBackend.CUDNN_ATTENTION,
}
_FUSED_OP = re.compile(r"_scaled_dot_product_(\w+?)_attention")
# On a GPU, and on the CPU.
_REFUSAL = re.compile("No available kernel|No viable backend")
# Torch also reports on the back ends that were not asked for.
_NO_REASON = re.compile("not used because|runtime disabled")
_WRAPPING = re.compile(r"^\[W[^\]]*\] Warning: |\s*\((Triggered internally at|function) .*\)$")


class Declined(Skip):
    """No permitted back end takes these inputs."""


def has_priority() -> bool:
    return "set_priority" in inspect.signature(attention.sdpa_kernel).parameters


def has_grouped_heads() -> bool:
    return "enable_gqa" in str(torch.ops.aten.scaled_dot_product_attention.default._schema)


def exists(backend: str, on_gpu: bool) -> bool:
    """Whether torch has it for this kind of device at all. Only a call tells more."""
    if not on_gpu:
        return backend in ("flash", "math")
    return backend != "cudnn" or not torch.version.hip


def is_enabled(backend: str) -> bool:
    """Whether torch's own choice may fall on it."""
    name = "mem_efficient" if backend == "efficient" else backend
    return bool(getattr(torch.backends.cuda, f"{name}_sdp_enabled")())


def only(backend: str) -> contextlib.AbstractContextManager[object]:
    """Permits one back end, without watching what runs."""
    return attention.sdpa_kernel([_MEMBERS[backend]])


class Dispatch:
    """SDPA with only these back ends permitted, or with torch's own choice if there are none."""

    def __init__(self, permitted: tuple[str, ...], priority: bool = False) -> None:
        self.permitted = permitted
        self._priority = {"set_priority": True} if priority else {}
        # The back end behind each call so far.
        self.ran: list[str] = []

    def __call__(self, *tensors: torch.Tensor, **options: Any) -> torch.Tensor:
        def call() -> torch.Tensor:
            with contextlib.ExitStack() as stack:
                if self.permitted:
                    members = [_MEMBERS[name] for name in self.permitted]
                    stack.enter_context(attention.sdpa_kernel(members, **self._priority))
                return functional.scaled_dot_product_attention(*tensors, **options)  # type: ignore[arg-type]

        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            try:
                with _Watch(self.ran):
                    return call()
            except RuntimeError as error:
                # Default dispatch has math to fall back on, so it has no right to refuse.
                if not self.permitted or not _REFUSAL.search(str(error)):
                    raise
                reason = (
                    _reason([str(each.message) for each in warned])
                    or _reason(_stderr_of(call).splitlines())
                    or str(error).partition(". ")[0]
                )
        raise Declined(f"torch declines: {reason}")


class _Watch(TorchDispatchMode):
    """Notes the back end by the op that is dispatched. Math has no op of its own but a softmax."""

    def __init__(self, ran: list[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._ran = ran

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first use imports the whole compiler.
        return False

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = func.overloadpacket.__name__
        if fused := _FUSED_OP.match(name):
            self._ran.append(fused[1])
        elif name.endswith(("_softmax", "_attention_math")):
            self._ran.append("math")
        return func(*args, **(kwargs or {}))


def _reason(lines: list[str]) -> str:
    told = (" ".join(_WRAPPING.sub("", line).split()) for line in lines)
    return " ".join(dict.fromkeys(line for line in told if line and not _NO_REASON.search(line)))


def _stderr_of(refused: Callable[[], object]) -> str:
    """Only for a call that is known to launch nothing, or a crash's last words would be lost."""
    # A pipe, since a container may have nowhere to write. What does not fit in it is dropped.
    reading, writing = os.pipe()
    for end in (reading, writing):
        os.set_blocking(end, False)
    saved = os.dup(2)
    with open(reading, "rb", buffering=0) as pipe:
        try:
            os.dup2(writing, 2)
            with contextlib.suppress(RuntimeError):
                refused()
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            os.close(writing)
        return (pipe.read() or b"").decode(errors="replace")
