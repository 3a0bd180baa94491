"""The `llm-speed` check for llama.cpp: prompt and generation speed, through llama-bench."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from apufleet_checks.benchmarks import rates
from apufleet_checks.cases import MIB, Case, Plan, Skip, Trial, Untestable
from apufleet_checks.llm import ceiling, endings, gguf, llama_bench, llama_cpp, models, own_server
from apufleet_checks.llm.llama_cpp import Device, LlamaCpp

# Raise it with any change that moves the figures, such as to a setting or a synthetic model.
_REVISION = "llama-bench r1"
_OWN = "own-model"
# The others load gigabytes, or take a second.
_BRIEF = "small/prompt"
# Beside the weights: the program, its compute buffers, and Llama-2-7B's KV cache for a token.
# Few models keep more than that.
_HOST_BYTES, _GPU_BUFFERS, _CPU_BUFFERS, _TOKEN_BYTES = 256 * MIB, 512 * MIB, 64 * MIB, MIB // 2
_PART = re.compile(r"(.*)-\d{5}(-of-(\d{5})\.gguf)")


class _Model(NamedTuple):
    path: str
    size: int
    # 0 if the worker cannot read the file.
    bytes_per_token: int


def cases(plan: Plan) -> Iterator[Case]:
    name = _OWN if plan.target.settings["model"] else plan.sized("llama-7b", "small")
    for phase in ("prompt", "generate"):
        run = functools.partial(_run, name, phase)
        case = f"{name}/{phase}"
        yield Case(case, run, brief=case == _BRIEF, compiles=plan.on_gpu)


def _run(name: str, phase: str, trial: Trial) -> None:
    build, device, params = llama_cpp.of(trial), llama_cpp.device_of(trial), trial.plan.params
    model = _owners(build, trial) if name == _OWN else _synthetic(name, build.scratch)
    tokens, steps, threads = params[phase], params["steps"], params["threads"]
    buffers = trial.plan.sized(_GPU_BUFFERS, _CPU_BUFFERS) + tokens * _TOKEN_BYTES
    trial.require_memory(device=model.size + buffers, host=_HOST_BYTES)
    prompt, generate = (tokens, 0) if phase == "prompt" else (0, tokens)
    test = llama_bench.Test(model.path, device, prompt, generate, steps, threads)
    try:
        timed = llama_bench.run(build, test, trial.beat)
    except endings.OutOfMemory as error:
        # A device with no room for the small model has not been tested.
        raise error if name == "small" else Skip(str(error)) from None
    trial.details["flags"] = " ".join(timed.flags)
    trial.details["model"] = str(timed.result.get("model_type", name))
    _require_on(device, timed.log, name)
    rates.record_throughput(trial, tokens, "tokens/s", timed.samples)
    if phase == "generate":
        ceiling.require_possible(trial, tokens / min(timed.samples), model.bytes_per_token)
    trial.definition = f"{_REVISION} tokens={tokens} steps={steps} threads={threads}"
    if name == _OWN:
        trial.message = os.path.basename(model.path)
        trial.definition += f" model={trial.message} bytes={model.size}"
    trial.timed = timed.bounds


def _require_on(device: Device, log: str, name: str) -> None:
    # Lookup tables stay in host memory, and can be most of an owner's model.
    on_device = re.findall(rf"\b{device.flag} model buffer size = .*", log)
    own_server.require_on(device, "\n".join(on_device) if on_device and name == _OWN else log)


@functools.cache
def _synthetic(name: str, directory: Path) -> _Model:
    models.write(models.SPEED_MODELS[name], path := directory / f"{name}.gguf")
    return _read(path)


def _read(path: Path) -> _Model:
    return _Model(str(path), gguf.file_bytes(path), gguf.bytes_per_token(path))


def _owners(build: LlamaCpp, trial: Trial) -> _Model:
    path = build.settings["model"]
    if build.settings["launcher"] and not os.access(path, os.R_OK):
        # It may be inside the image.
        return _Model(path, _size_there(build, path, trial), 0)
    try:
        return _read(Path(path))
    except ValueError as error:
        raise Untestable(f"the runtime's model {error}") from None


def _size_there(build: LlamaCpp, path: str, trial: Trial) -> int:
    parts = _parts(path)
    command = ["/bin/sh", "-c", 'stat -L -c %s "$@" || :', "sh", *parts]
    sizes = build.output(command, trial.beat).out.split()
    if len(sizes) != len(parts):
        raise Untestable(f"the runtime's model {path} is not found where llama.cpp runs")
    return sum(map(int, sizes))


def _parts(path: str) -> list[str]:
    if not (split := _PART.fullmatch(path)):
        return [path]
    return [f"{split[1]}-{number:05}{split[2]}" for number in range(1, int(split[3]) + 1)]
