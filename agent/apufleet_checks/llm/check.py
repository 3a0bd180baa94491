"""The `llm` check: the owner's llama-server on small models, against a float64 reference."""

import functools
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from apufleet_checks.cases import MIB, Case, Failure, Plan, Skip, Trial, Untestable
from apufleet_checks.llm import judge, llama_cpp, models, own_server, texts
from apufleet_checks.llm.llama_cpp import CPU, Device
from apufleet_checks.llm.models import MODELS, Model
from apufleet_checks.llm.own_server import Forced, OwnServer
from apufleet_checks.llm.texts import Text

# For the server itself, and for its buffers on the device, beside the model.
_HOST_BYTES, _DEVICE_BYTES = 256 * MIB, 64 * MIB
_SLOT_TOKENS = 256
_LOG_KEPT = 2000


class _Configured(Untestable):
    """A wrong answer that the host's own settings for llama.cpp could explain."""


@dataclass(frozen=True)
class Setup:
    """How a server is started, and what it is asked."""

    flash: bool = True
    # Tokens of a prompt that are computed together.
    micro_batch: int = 512
    cache: str = "f16"
    slots: int = 1
    # Whether the slots share one KV cache.
    unified: bool = False
    long_prompt: bool = False

    def flags(self, context: int) -> list[object]:
        flags: list[object] = ["-fa", "on" if self.flash else "off", "-ub", self.micro_batch]
        flags += ["-ctk", self.cache, "-ctv", self.cache, "-np", self.slots]
        return [*flags, "-c", context * self.slots, *(["--kv-unified"] * self.unified)]


_SMALL_BATCHES = Setup(micro_batch=32)
SETUPS = {
    "flash": Setup(),
    "no-flash": Setup(flash=False),
    "micro-batches": _SMALL_BATCHES,
    "long-prompt": Setup(long_prompt=True),
    "q8_0-cache": Setup(cache="q8_0"),
    "parallel": replace(_SMALL_BATCHES, slots=4, unified=True),
    "parallel-split": replace(_SMALL_BATCHES, slots=4),
}
# By setup, its models. Every model runs with flash attention.
_MODELS = {
    "flash": tuple(MODELS),
    "no-flash": ("dense-f16", "moe-f16", "head128-f16"),
    "micro-batches": ("dense-f16", "moe-f16"),
    "long-prompt": ("dense-f16",),
    "q8_0-cache": ("dense-f16", "head128-f16"),
    "parallel": ("dense-f16", "moe-f16"),
    "parallel-split": ("dense-q4_k",),
}
_BRIEF = ("dense-q4_k/flash", "moe-f16/no-flash", "dense-f16/parallel")


def cases(plan: Plan) -> Iterator[Case]:
    for model in MODELS:
        for setup in (name for name, chosen in _MODELS.items() if model in chosen):
            name, run = f"{model}/{setup}", functools.partial(_run, MODELS[model], SETUPS[setup])
            yield Case(name, run, brief=name in _BRIEF, compiles=plan.on_gpu)


def _run(model: Model, setup: Setup, trial: Trial) -> None:
    device, path = llama_cpp.device_of(trial), _written(model, llama_cpp.of(trial).scratch)
    size = path.stat().st_size
    trial.require_memory(device=size + _DEVICE_BYTES, host=size + _HOST_BYTES)
    try:
        errors = _compare(model, path, setup, device, trial, trial.details)
    except Failure as failure:
        if device is CPU:
            raise
        raise Failure(f"{failure}; {_blame(model, path, setup, trial)}") from None
    median, worst = statistics.median(errors), max(errors)
    trial.measure("median_error", median, "1")
    trial.measure("worst_error", worst, "1")


@functools.cache
def _written(model: Model, directory: Path) -> Path:
    models.write(model, path := directory / f"{model.name}.gguf")
    return path


def _blame(model: Model, path: Path, setup: Setup, trial: Trial) -> str:
    """Repeat a case that has failed on a GPU with none, and say what that shows."""
    try:
        _compare(model, path, setup, CPU, trial, {})
    except Failure as failure:
        trial.details |= {"blame": "build", "on_cpu": str(failure)}
        return "it fails on the CPU too, so the build or the host is to blame, and not the GPU"
    except _Configured:
        raise
    except (Skip, Untestable) as error:
        return f"it could not be repeated on the CPU: {error}"
    trial.details["blame"] = "gpu"
    return "it passes on the CPU, so the GPU, its driver or llama.cpp's back end is to blame"


def task_of(model: Model, setup: Setup) -> tuple[list[Text], list[object], judge.Limits]:
    """Return a case's texts, its server's flags, and the errors that are allowed."""
    chosen = [texts.long_text(model)] if setup.long_prompt else texts.texts(model)
    longest = max(len(text.prompt) + len(text.forced) for text in chosen)
    flags = setup.flags(context=(longest // _SLOT_TOKENS + 1) * _SLOT_TOKENS)
    return chosen, flags, judge.limits_for(model, coarse_cache=setup.cache != "f16")


def _switched(flags: list[object], changes: Sequence[str]) -> list[object]:
    changed = list(flags)
    for flag, value in zip(changes[::2], changes[1::2], strict=True):
        changed[flags.index(flag) + 1] = value
    if changes and changed == flags:
        raise Skip("the case has that already")
    return changed


def _compare(
    model: Model, path: Path, setup: Setup, device: Device, trial: Trial, details: dict[str, str]
) -> list[float]:
    """Return the error at each position, or raise Failure."""
    chosen, flags, limits = task_of(model, setup)
    if switch := trial.plan.switch:
        flags = _switched(flags, switch.flags)
    details["flags"] = " ".join(map(str, flags))
    errors: list[float] = []
    with own_server.start(llama_cpp.of(trial), path, device, flags, trial.beat) as server:
        try:
            for together in requests(chosen, setup, trial):
                for text, answer in zip(together, _force(server, together), strict=True):
                    errors += _judge(text, answer, together, limits)
        except Failure as failure:
            details["log"] = (log := server.log)[-_LOG_KEPT:]
            # A wrong answer from the CPU says nothing of the GPU.
            own_server.require_on(device, log)
            if device is CPU and own_server.SYSTEM_CONFIG in log:
                raise _Configured(
                    f"on the CPU, {failure}; the settings in {own_server.SYSTEM_CONFIG} may be "
                    "the cause: move them to ~/.config/llama.cpp/, which the check leaves out"
                ) from None
            raise
        own_server.require_on(device, log := server.log)
    if device is not CPU and (splits := re.findall(r"graph splits += (.+)", log)):
        # With more than two, some operation ran on the CPU.
        details["graph_splits"] = splits[-1]
    return errors


def requests(chosen: Sequence[Text], setup: Setup, trial: Trial) -> Iterator[Sequence[Text]]:
    """Yield the texts to send at once. They change places, so that stale data shows."""
    if setup.slots > 1:
        for number in range(trial.plan.params["rounds"]):
            first = (trial.seed + number) % len(chosen)
            yield [*chosen[first:], *chosen[:first]]
    else:
        several = setup.micro_batch < len(chosen[0].prompt)
        yield from ([text] for text in (chosen if several else chosen[:1]))


def _force(server: OwnServer, together: Sequence[Text]) -> list[Forced]:
    return server.force([(text.prompt, text.forced_text) for text in together], len(models.TOKENS))


def _judge(text: Text, answer: Forced, others: Sequence[Text], limits: judge.Limits) -> list[float]:
    if answer.ids != text.forced:
        if any(answer.ids == other.forced for other in others):
            raise Failure("a request got the answer to another that ran beside it")
        raise Failure(f"it was made to write the tokens {text.forced}, and wrote {answer.ids}")
    errors = judge.errors(answer.log_probabilities, text.expected)
    if complaint := judge.complaint(errors, limits):
        raise Failure(complaint)
    return errors
