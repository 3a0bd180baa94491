"""The `llm` check for Ollama: small models of ours, against a float64 reference."""

import functools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from apufleet_checks.cases import Case, Failure, Plan, Skip, Trial, Untestable
from apufleet_checks.llm import judge, texts
from apufleet_checks.llm.models import FIRST_PLAIN, MODELS, TOKENS, Model
from apufleet_checks.llm.servers import ollama, ollama_store
from apufleet_checks.llm.servers.endpoint import reading
from apufleet_checks.llm.texts import Text

_IDS = {text: number for number, text in enumerate(TOKENS)}
_CONTEXT_STEP = 256
# Where Ollama has fewer slots than requests, each position computes its whole prompt again.
_PARALLEL_POSITIONS = 6
# Three times the median error of a q4_0 KV cache, which can also change a mixture's experts.
_Q4_CACHE = judge.Limits(0.15, 0.5)

Positions = list[dict[int, float]]


@dataclass(frozen=True)
class Setup:
    # Tokens of a prompt that are computed together.
    batch: int = 512
    parallel: bool = False
    long_prompt: bool = False


SETUPS = {
    "plain": (Setup(), tuple(MODELS)),
    "micro-batches": (Setup(batch=32), ("dense-f16", "moe-f16")),
    "long-prompt": (Setup(long_prompt=True), ("dense-f16",)),
    "parallel": (Setup(batch=32, parallel=True), ("dense-f16", "moe-f16")),
}
_BRIEF = ("dense-q4_k/plain", "moe-f16/plain", "dense-f16/parallel")


def cases(plan: Plan) -> Iterator[Case]:
    for model in MODELS.values():
        for kind, (setup, chosen) in SETUPS.items():
            if model.name in chosen:
                name, run = f"{model.name}/{kind}", functools.partial(_run, model, setup)
                yield Case(name, run, brief=name in _BRIEF, compiles=plan.on_gpu)


def _run(model: Model, setup: Setup, trial: Trial) -> None:
    with ollama.of(trial).uploaded(model, trial) as name:
        compare = functools.partial(_compare, name, model, setup, trial)
        try:
            errors = compare(on_gpu=trial.plan.on_gpu)
        except Failure as failure:
            on_cpu: Exception | None = failure
            if trial.plan.on_gpu:
                ollama_store.unload(ollama.of(trial).endpoint, name)
                try:
                    compare(on_gpu=False)
                    on_cpu = None
                except (Failure, Skip, Untestable) as error:
                    on_cpu = error
            return _conclude(failure, on_cpu, trial)
    median, worst = statistics.median(errors), max(errors)
    trial.measure("median_error", median, "1")
    trial.measure("worst_error", worst, "1")
    trial.message = f"error {median:.2g}, at worst {worst:.2g}, in {len(errors)} positions"
    return None


class _LikeCoarseCache(Failure):
    """The errors are too large, but no larger than a setting that cannot be read would cause."""


def _conclude(failure: Failure, on_cpu: Exception | None, trial: Trial) -> None:
    """Raise the failure, with what its repeat on the CPU shows."""
    if isinstance(failure, _LikeCoarseCache) and isinstance(on_cpu, _LikeCoarseCache):
        trial.warnings.append(
            f"{failure}; that is to be expected if OLLAMA_KV_CACHE_TYPE is q4_0, which cannot be "
            "read here, and is otherwise a fault"
        )
    elif not trial.plan.on_gpu:
        raise failure
    elif on_cpu is None:
        trial.details["blame"] = "gpu"
        raise Failure(
            f"{failure}; it passes on the CPU, so the GPU, its driver or Ollama's back end is to "
            "blame"
        )
    elif isinstance(on_cpu, Failure):
        trial.details |= {"blame": "build", "on_cpu": str(on_cpu)}
        raise Failure(
            f"{failure}; it fails on the CPU too, so Ollama or the host is to blame, and not "
            "the GPU"
        )
    else:
        raise Failure(f"{failure}; it could not be repeated on the CPU: {on_cpu}")


def _compare(name: str, model: Model, setup: Setup, trial: Trial, on_gpu: bool) -> list[float]:
    """Return the error at each position, or raise Failure."""
    server = ollama.of(trial)
    chosen = [texts.long_text(model)] if setup.long_prompt else texts.texts(model)
    longest = max(len(text.prompt) + len(text.forced) for text in chosen)
    context = (longest // _CONTEXT_STEP + 1) * _CONTEXT_STEP
    # More threads spin on a busy host.
    options = {"num_ctx": context, "num_batch": setup.batch, "num_thread": 1}
    options |= ollama.placement(on_gpu)
    errors: list[float] = []
    for together in _rounds(chosen, setup, trial):
        answers: list[Positions] = [[] for _ in together]
        for place in range(_PARALLEL_POSITIONS if setup.parallel else len(together[0].forced)):
            asks = [functools.partial(_ask, server, name, options, t, place) for t in together]
            for answer, position in zip(answers, server.together(asks, trial.beat), strict=True):
                answer.append(position)
        # First, since a wrong answer from the CPU says nothing of the GPU.
        server.require_on(name, on_gpu)
        for text, answer in zip(together, answers, strict=True):
            errors += _judge(text, answer, together, model, server)
    return errors


def _rounds(chosen: Sequence[Text], setup: Setup, trial: Trial) -> Iterator[Sequence[Text]]:
    """Yield the texts to send at once. They change places, so that stale data shows."""
    if not setup.parallel:
        yield from ([text] for text in chosen[: 2 if setup.batch < len(chosen[0].prompt) else 1])
        return
    for number in range(trial.plan.params["rounds"]):
        first = (trial.seed + number) % len(chosen)
        yield [*chosen[first:], *chosen[:first]]


def _ask(
    server: ollama.Ollama, name: str, options: Mapping[str, Any], text: Text, place: int
) -> dict[int, float]:
    """Ollama cannot force a text, so each position is a request. Its cache makes that one step."""
    answer = server.generate(
        {
            "model": name,
            "prompt": text.prompt_text + "".join(TOKENS[token] for token in text.forced[:place]),
            "logprobs": True,
            "top_logprobs": judge.TOP,
            "keep_alive": ollama.KEEP_ALIVE,
            "options": {**options, "num_predict": 1, "temperature": 0},
        }
    )
    if answer.get("response") in TOKENS[FIRST_PLAIN:] and "logprobs" not in answer:
        raise Untestable("this Ollama gives no log-probabilities; upgrade it")
    with reading("Ollama's log-probabilities"):
        # There are none where the likeliest token ends the text, which in our models is a fault.
        tops = [top for each in answer.get("logprobs", [])[:1] for top in each["top_logprobs"]]
        return {_IDS.get(top["token"], -1): top["logprob"] for top in tops}


def _judge(
    text: Text, answer: Positions, others: Sequence[Text], model: Model, server: ollama.Ollama
) -> list[float]:
    cache = server.setting("OLLAMA_KV_CACHE_TYPE")
    limits = judge.limits_for(model, coarse_cache=cache not in ("", "f16"))
    limits = _Q4_CACHE if cache == "q4_0" else limits
    errors = judge.errors(answer, text.expected[: len(answer)])
    if not (complaint := judge.complaint(errors, limits)):
        return errors
    for other in others:
        as_other = judge.errors(answer, other.expected[: len(answer)])
        if any(
            theirs <= limits.median < limits.worst < own
            for theirs, own in zip(as_other, errors, strict=True)
        ):
            raise Failure("a request got the answer to another that ran beside it")
    could_be_cache = cache is None and not judge.complaint(errors, _Q4_CACHE)
    raise (_LikeCoarseCache if could_be_cache else Failure)(complaint)
