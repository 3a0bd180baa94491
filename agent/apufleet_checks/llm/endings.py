"""What it means when one of llama.cpp's programs ends before its work is done."""

import re
import signal

from apufleet_checks.cases import Failure, Skip, Untestable
from apufleet_checks.llm.programs import last_words

# As a shell reports a program that it cannot find or execute, and the linker a missing library.
_NOT_RUN = (126, 127)
_NO_MEMORY = re.compile(
    r"out of memory|OutOf(Device|Host)Memory|bad_alloc|(failed|unable) to allocate", re.IGNORECASE
)
_TOO_OLD = re.compile(r"unknown model architecture|has invalid ggml type")
_BAD_FLAG = re.compile(r"error: (invalid|unknown) (argument|parameter)|error while handling arg")
_GPU_ERROR = re.compile(r"(CUDA|ROCm|HIP) error|vk::\w+.*Error|DeviceLost|Memory access fault")
_TELLING = re.compile(r"GGML_ASSERT|what\(\):|\berror\b|\bfailed\b", re.IGNORECASE)
_MAX_LINE = 300


class OutOfMemory(Untestable):
    pass


def explain(name: str, status: int, log: str) -> Exception:
    """Only a crash or an error of the GPU is a failure. Any other ending has tested nothing."""
    if status in _NOT_RUN:
        return Untestable(f"cannot run {name}: {last_words(log)}")
    if line := _line(_TOO_OLD, log):
        return Skip(f"this llama.cpp cannot load the model: {line}")
    if line := _line(_BAD_FLAG, log):
        return Untestable(f"{name} does not take what it was given: {line}")
    # A buffer that cannot be pinned is only a warning, which may be long past.
    if line := _line(
        _NO_MEMORY, "\n".join(each for each in log.splitlines() if "pinned" not in each)
    ):
        return OutOfMemory(f"out of memory: {line}")
    cause = _line(_GPU_ERROR, log) or _line(_TELLING, "\n".join(log.splitlines()[-40:]))
    if status - 128 in set(signal.Signals):
        fate = f"crashed: {name} died of {signal.Signals(status - 128).name}"
        return Failure(f"{fate}: {cause}" if cause else fate)
    kind = Failure if _GPU_ERROR.search(log) else Untestable
    return kind(
        f"{name} exited with status {status}: {cause or last_words(log) or 'no reason given'}"
    )


def _line(pattern: re.Pattern[str], log: str) -> str:
    return next((each.strip()[:_MAX_LINE] for each in log.splitlines() if pattern.search(each)), "")
