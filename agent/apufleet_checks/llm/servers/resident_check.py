"""The `llm` check for a resident model. With no reference, only gross damage shows."""

import functools
import math
import random
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from apufleet_checks.cases import Case, Failure, Plan, Skip, Trial, Untestable
from apufleet_checks.llm.servers import resident_server
from apufleet_checks.llm.servers.endpoint import reading
from apufleet_checks.llm.servers.residents import Resident

_TOP = 10
_REQUEST = {
    "prompt": "The river rises in the hills, and on its way to the sea it passes three towns. The "
    "first is known for its mills, the second for its bridges, and the third for its",
    "max_tokens": 16,
    "logprobs": _TOP,
}
_AT_ONCE = 4
_NONCE_DIGITS = 8
# Flash attention, the batch size and a q8_0 cache have moved a small model by up to 0.14.
_CHANGED = 0.3
# A change is reported in so many runs, and is then taken as the new normal.
_WARNINGS = 3
# The shares of nonces that a model repeats if it can, and below which it has stopped doing so.
_ECHOES, _ECHOES_NO_MORE = 0.9, 0.5
# A trained model of this size can repeat what it has just read three times.
_LEAST_PARAMS = 10**8


class Position(NamedTuple):
    token: str
    # The log-probability of that token, and by their texts those of the likeliest.
    chosen: Any
    top: dict[str, Any]


def cases(plan: Plan) -> Iterator[Case]:
    for name, run in (("answers", _answers), ("parallel", _parallel), ("unchanged", _unchanged)):
        yield Case(f"resident/{name}", run, brief=True, compiles=plan.on_gpu)


def _answers(trial: Trial) -> None:
    positions = _ask(resident_server.model_for(trial), trial)
    trial.message = f"{trial.details['model']} answers, with " + (
        "finite log-probabilities" if positions else "no log-probabilities"
    )


def _ask(model: Resident, trial: Trial) -> list[Position]:
    server = resident_server.of(trial)
    (answer,) = server.together([functools.partial(server.complete, model, _REQUEST)], trial.beat)
    with reading("the server's answer"):
        choice = answer["choices"][0]
        positions = _positions(choice.get("logprobs") or {})
        if not (positions or choice["text"] or answer.get("usage", {}).get("completion_tokens")):
            raise Untestable("the server answered with no tokens")
    for place, position in enumerate(positions, 1):
        if not all(map(_is_finite, [position.chosen, *position.top.values()])):
            raise Failure(f"the log-probabilities of token {place} are not finite")
    return positions


def _positions(given: Any) -> list[Position]:
    """llama.cpp uses the form of OpenAI's chat API, and vLLM that of its completions."""
    if "content" in given:
        return [
            Position(
                each["token"],
                each["logprob"],
                # Parts of characters have the same text, and the likeliest of them comes first.
                {top["token"]: top["logprob"] for top in reversed(each.get("top_logprobs") or [])},
            )
            for each in given["content"] or ()
        ]
    tokens = given.get("tokens") or []
    tops = given.get("top_logprobs") or [None] * len(tokens)
    rows = zip(tokens, given.get("token_logprobs") or [], tops, strict=False)
    return [Position(token, chosen, dict(top or {})) for token, chosen, top in rows]


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _parallel(trial: Trial) -> None:
    server, model = resident_server.of(trial), resident_server.model_for(trial)
    count = _AT_ONCE * trial.plan.params["rounds"]
    numbers = range(10 ** (_NONCE_DIGITS - 1), 10**_NONCE_DIGITS)
    nonces = [str(number) for number in random.Random(trial.seed).sample(numbers, count)]
    echoes = 0
    for first in range(0, count, _AT_ONCE):
        batch = nonces[first : first + _AT_ONCE]
        asks = [functools.partial(_echo, server, model, nonce) for nonce in batch]
        for nonce, text in zip(batch, server.together(asks, trial.beat), strict=True):
            if any(other in text for other in nonces if other != nonce):
                trial.details |= {"sent": nonce, "answer": server.endpoint.quote(text)}
                raise Failure("a request got a number that only another request had")
            echoes += nonce in text
    trial.measure("echo_share", echoes / count, "1")
    trial.message = f"{echoes} of {count} requests got their own number back, and none another's"
    if echoes >= _ECHOES * count:
        server.keep(True, "echoes", *_key(model))
    elif echoes < _ECHOES_NO_MORE * count and server.recall("echoes", *_key(model)):
        trial.warnings.append(
            f"changed: the model repeats the number in {echoes} of {count} prompts, and used to "
            "repeat nearly all"
        )
    elif not echoes and (model.meta.get("n_params") or math.inf) < _LEAST_PARAMS:
        raise Skip("all were answered, but this model repeats no number, so no mix-up would show")
    elif not echoes:
        trial.warnings.append(
            f"the model repeats the number in none of {count} prompts, so it may be writing "
            "nonsense: read one of its answers"
        )


def _echo(server: resident_server.ResidentServer, model: Resident, nonce: str) -> str:
    prompt = f"Code: {nonce}\n" * 3 + "Code:"
    answer = server.complete(model, {"prompt": prompt, "max_tokens": _NONCE_DIGITS + 4})
    with reading("the server's answer"):
        return str(answer["choices"][0]["text"])


def _unchanged(trial: Trial) -> None:
    server, model = resident_server.of(trial), resident_server.model_for(trial)
    now = _ask(model, trial)
    if not any(position.top for position in now):
        raise Skip("the server gives no log-probabilities to compare")
    key = ("golden", *_key(model), _REQUEST)
    golden, warned = _stored(server.recall(*key))
    if not golden:
        server.keep({"positions": now, "warned": 0}, *key)
        raise Skip("this is the model's first answer, stored for later runs to be compared with")
    difference = _difference(golden, now)
    trial.message = f"log-probabilities are within {difference:.2g} of the stored ones"
    if difference <= _CHANGED:
        server.keep({"positions": golden, "warned": 0}, *key)
        return
    warned += 1
    is_last = warned >= _WARNINGS
    server.keep({"positions": now if is_last else golden, "warned": warned % _WARNINGS}, *key)
    trial.warnings.append(
        f"changed: log-probabilities differ from the stored ones by {difference:.2g} (limit "
        f"{_CHANGED:g}), through new settings or a fault; this is warning {warned} of "
        f"{_WARNINGS}, after which the new answer is stored"
    )


def _stored(kept: Any) -> tuple[list[Position], int]:
    try:
        positions = [Position(*each) for each in kept["positions"]]
        return positions, min(int(kept["warned"]), _WARNINGS - 1)
    except (TypeError, KeyError, ValueError):
        return [], 0


def _key(model: Resident) -> list[object]:
    return [model.name, model.meta.get("size"), model.meta.get("n_params"), model.context]


def _difference(golden: Sequence[Position], now: Sequence[Position]) -> float:
    """The median over the positions that have the same text before them."""
    differences = []
    for old, new in zip(golden, now, strict=False):
        if old.top and new.top:
            # A token that has left the list is at most as likely as its last.
            floor = min(new.top.values())
            gaps = [
                value - new.top.get(token, min(floor, value)) for token, value in old.top.items()
            ]
            differences.append(math.hypot(*gaps) / math.sqrt(len(gaps)))
        if old.token != new.token:
            break
    return statistics.median(differences or [0.0])
