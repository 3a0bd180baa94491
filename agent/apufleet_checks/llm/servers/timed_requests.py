"""Times a server's two phases with prompts that its cache has not seen."""

import functools
import itertools
import secrets
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from apufleet_checks.benchmarks import rates
from apufleet_checks.cases import Case, Plan, Trial, Untestable
from apufleet_checks.llm import ceiling

# Raise it with any change that moves the figures.
_REVISION = "server r1"
# Room for a nonce, and for the few tokens by which a prompt misses its size.
MARGIN = 64
# Before generating, enough for a model to go on counting.
_SHORT_PROMPT = 60
_NONCE_DIGITS = 9
_PILOTS = 4
_NEAR = 0.03


class Sample(NamedTuple):
    # Of the phase that was timed, without any that came from a cache.
    tokens: int
    seconds: float


# Takes a prompt and the tokens to generate. With one, it times the prompt.
Ask = Callable[[str, int], Sample]


def cases(
    plan: Plan, name: str, run: Callable[[str, Trial], None], brief: bool = False
) -> Iterator[Case]:
    for phase in ("prompt", "generate"):
        is_brief = brief and phase == "prompt"
        yield Case(f"{name}/{phase}", functools.partial(run, phase), is_brief, compiles=plan.on_gpu)


def measure(trial: Trial, phase: str, ask: Ask, context: int | None) -> int:
    """Record the throughput and the definition, and return the tokens that a sample stands for."""
    asked, steps = trial.plan.params[phase], trial.plan.params["steps"]
    room = (context or asked + 2 * MARGIN) - (MARGIN if phase == "prompt" else 2 * MARGIN)
    if (tokens := min(asked, room)) < min(asked, 2):
        raise Untestable(f"the model's context of {context} tokens is too short to time")
    if tokens < asked:
        trial.message = f"scaled down to {tokens} tokens, to fit the model's context"
    if phase == "prompt":
        letters, predict = _letters_for(tokens, ask), 1
    else:
        letters, predict = _SHORT_PROMPT, tokens
        ask(_prompt(letters), 2)
    started = time.monotonic()
    samples = [ask(_prompt(letters), predict) for _ in range(steps)]
    trial.timed = started, time.monotonic()
    whole = [each for each in samples if each.tokens >= max(tokens / 2, 1) and each.seconds > 0]
    if not whole:
        raise Untestable(
            f"the server timed at most {max(each.tokens for each in samples)} of {tokens} tokens: "
            + ("the rest came from its cache" if phase == "prompt" else "the model stopped early")
        )
    seconds = [each.seconds * tokens / each.tokens for each in whole]
    rates.record_throughput(trial, tokens, "tokens/s", seconds)
    trial.definition = f"{_REVISION} tokens={tokens} steps={steps}"
    return int(tokens)


def require_possible(trial: Trial, tokens: int, bytes_per_token: int) -> None:
    """A server counts the first token too, which the prompt's work has produced."""
    counted = float(trial.measurements[0]["value"])  # type: ignore[arg-type]
    # A sample may have had only half the tokens.
    ceiling.require_possible(trial, counted * (1 - 2 / tokens), bytes_per_token)


def _letters_for(tokens: int, ask: Ask) -> int:
    """Find the length of a prompt of about so many tokens. This warms the server up too."""
    # No token is shorter than a letter, so the first try fits the context.
    letters = tokens
    for _ in range(_PILOTS):
        got = ask(_prompt(letters), 1).tokens
        if abs(got - tokens) <= max(_NEAR * tokens, 2) or got < letters / 8:
            break
        letters = round(letters * tokens / got) if got else letters
    return letters


def _prompt(letters: int) -> str:
    """A nonce, and then numbers that count up. Not the job's seed, which a rerun repeats."""
    nonce = str(10 ** (_NONCE_DIGITS - 1) + secrets.randbelow(9 * 10 ** (_NONCE_DIGITS - 1)))
    words = itertools.chain([f"{nonce}."], (f"{number}," for number in range(1, letters)))
    return " ".join(words)[: max(letters, _NONCE_DIGITS)]
