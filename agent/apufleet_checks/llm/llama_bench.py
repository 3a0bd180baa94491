"""Runs one test in llama-bench, with every setting stated and then checked in its result."""

import functools
import json
import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from apufleet_checks.cases import Skip, Untestable
from apufleet_checks.llm import endings
from apufleet_checks.llm.llama_cpp import CPU, Device, LlamaCpp

_POLL_SECONDS = 0.05
# More than any model has.
_ALL_LAYERS = 999
_MAX_SAID = 300


class Test(NamedTuple):
    model: str
    device: Device
    # Tokens. One of the two is 0.
    prompt: int
    generate: int
    repeats: int
    threads: int


class Setting(NamedTuple):
    flag: str
    value: object
    # The field of the result that echoes it, and what it must say there if not `value`.
    field: str
    echo: object = None


class Timed(NamedTuple):
    # Seconds for all of a test's tokens.
    samples: list[float]
    # When the samples began and ended, by time.monotonic().
    bounds: tuple[float, float]
    flags: list[str]
    result: Mapping[str, Any]
    log: str


def run(build: LlamaCpp, test: Test, beat: Callable[[], None]) -> Timed:
    settings = settings_for(test, _usage(build, beat))
    flags = [str(word) for setting in settings for word in (setting.flag, setting.value)]
    flags += ["-r", str(test.repeats)]
    # Only the verbose log tells where the weights are.
    command = [build.path("llama-bench"), "-m", test.model, *flags, "-o", "jsonl", "-v"]
    ended = math.inf
    with build.running([*command, "--progress"], beat, counts_cpu=True) as (program, progress):
        while not program.has_ended(_POLL_SECONDS):
            progress.look()
            # The result is printed after the last sample, and freeing a model can take long.
            if ended == math.inf and "samples_ns" in program.out:
                ended = time.monotonic()
        ended = min(ended, time.monotonic())
        status, out, log = program.status(), program.out, program.log
    if status:
        raise endings.explain("llama-bench", status, log)
    result = _result(out)
    _require_echoed(settings, result)
    samples = _samples(result, test.repeats)
    return Timed(samples, (ended - sum(samples), ended), flags, result, log)


def settings_for(test: Test, usage: str) -> list[Setting]:
    """Choose by a build's --help, since older ones read `-fa on` as off without a word."""
    offered = dict(re.findall(r"(?m)^ *(-[a-z]+),? +--\S+ +(\S+)", usage))
    if "-dev" not in offered:
        raise Skip("this llama-bench is too old to be told which device to use")
    wanted = (
        Setting("-p", test.prompt, "n_prompt"),
        Setting("-n", test.generate, "n_gen"),
        Setting("-d", 0, "n_depth"),
        Setting("-dev", test.device.flag, "devices"),
        Setting("-ngl", 0 if test.device is CPU else _ALL_LAYERS, "n_gpu_layers"),
        Setting("-ncmoe", 0, "n_cpu_moe"),
        Setting("-nkvo", 0, "no_kv_offload"),
        Setting("-fa", "on" if "on|" in offered.get("-fa", "") else 1, "flash_attn", 1),
        Setting("-b", 2048, "n_batch"),
        Setting("-ub", 512, "n_ubatch"),
        Setting("-ctk", "f16", "type_k"),
        Setting("-ctv", "f16", "type_v"),
        Setting("-t", test.threads, "n_threads"),
        Setting("--poll", 50, "poll"),
    )
    loading = (
        [Setting("-lm", "none", "load_mode")]
        if "-lm" in offered
        else [Setting("-mmp", 0, "use_mmap"), Setting("-dio", 0, "use_direct_io")]
    )
    words = set(re.findall(r"(?<!\S)--?[a-z]+\b", usage))
    return [setting for setting in (*wanted, *loading) if setting.flag in words]


@functools.cache
def _usage(build: LlamaCpp, beat: Callable[[], None]) -> str:
    program = build.path("llama-bench")
    try:
        return "\n".join(build.output([program, "--help"], beat))
    except Untestable:
        # Images that are made for serving leave it out.
        if build.output(["/bin/sh", "-c", '[ -e "$0" ] || echo absent', program], beat).out:
            raise Skip(f"there is no {program}") from None
        raise


def _result(out: str) -> Mapping[str, Any]:
    """Libraries and wrappers may print lines of their own."""
    lines = [line for line in out.splitlines() if "samples_ns" in line]
    try:
        (result,) = map(json.loads, lines)
        return dict(result)
    except (ValueError, TypeError):
        said = f"{len(lines)} results" if len(lines) > 1 else repr(out[:_MAX_SAID])
        raise Untestable(f"llama-bench was to print one result, and printed {said}") from None


def _require_echoed(settings: Sequence[Setting], result: Mapping[str, Any]) -> None:
    """Fields come and go between builds, but none has lacked the counts of tokens."""
    for flag, value, field, echo in settings:
        known = field in result or field in ("n_prompt", "n_gen")
        if known and result.get(field) != (value if echo is None else echo):
            raise Untestable(
                f"llama-bench was given {flag} {value}, "
                f"and ran with {field} {json.dumps(result.get(field))}"
            )


def _samples(result: Mapping[str, Any], repeats: int) -> list[float]:
    found = result.get("samples_ns")
    times = found if isinstance(found, list) else []
    seconds = [each / 1e9 for each in times if isinstance(each, int) and each > 0]
    if len(seconds) != repeats:
        said = json.dumps(found)[:_MAX_SAID]
        raise Untestable(f"llama-bench was to give {repeats} times, and gave {said}")
    return seconds
