"""The `llm-speed` check for a resident model: the server's timings, or else a stream's."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from apufleet_checks.cases import Case, Failure, Plan, Trial, Untestable
from apufleet_checks.llm import gguf
from apufleet_checks.llm.servers import resident_server, timed_requests
from apufleet_checks.llm.servers.endpoint import reading
from apufleet_checks.llm.servers.residents import Resident
from apufleet_checks.llm.servers.timed_requests import Sample

# The weights are all of a model's file but its header.
_LEAST_WEIGHTS = 0.95
# A stream whose pieces come within this share of the whole wait was held back and sent at once.
_BUFFERED = 0.01


@dataclass
class _Streamed:
    # When each piece came, in seconds after the request.
    times: list[float] = field(default_factory=list)
    timings: Mapping[str, Any] = field(default_factory=dict)
    usage: Mapping[str, Any] = field(default_factory=dict)


def cases(plan: Plan) -> Iterator[Case]:
    return timed_requests.cases(plan, "resident", _run)


def _run(phase: str, trial: Trial) -> None:
    server, model = resident_server.of(trial), resident_server.model_for(trial)
    answers: list[_Streamed] = []

    def ask(prompt: str, predict: int) -> Sample:
        request = {"prompt": prompt, "max_tokens": predict}
        answers.extend(server.together([lambda: _stream(server, model, request)], trial.beat))
        with reading("the server's timings"):
            return (_of_prompt if predict == 1 else _of_generation)(answers[-1])

    tokens = timed_requests.measure(trial, phase, ask, model.context)
    clock = "server" if all(each.timings for each in answers) else "stream"
    trial.message = "; ".join(filter(None, [trial.message, trial.details["model"]]))
    trial.definition += f" clock={clock} model={trial.details['model']}"
    if size := model.meta.get("size"):
        trial.definition += f" bytes={size}"
    # A draft model makes several tokens from one reading of the weights.
    plain = clock == "server" and not any(each.timings.get("draft_n") for each in answers)
    if phase == "generate" and plain and server.process["uses_gpu"]:
        timed_requests.require_possible(trial, tokens, _bytes_per_token(model))


def _stream(
    server: resident_server.ResidentServer, model: Resident, request: Mapping[str, Any]
) -> _Streamed:
    streamed, started, finished = _Streamed(), time.perf_counter(), False
    with reading("the server's stream"):
        for event in server.stream(model, request):
            if "error" in event:
                raise Untestable(f"the server says: {server.endpoint.quote(event['error'])}")
            for choice in (event.get("choices") or [])[:1]:
                finished = finished or bool(choice.get("finish_reason"))
                if choice.get("text") or (not streamed.times and finished):
                    streamed.times.append(time.perf_counter() - started)
            streamed.timings = event.get("timings") or streamed.timings
            streamed.usage = event.get("usage") or streamed.usage
    if not streamed.times:
        raise Untestable("the server streamed no tokens")
    if not (finished or streamed.usage or streamed.timings):
        raise Failure("crashed, unless someone stopped it just then: its answer broke off")
    return streamed


def _of_prompt(answer: _Streamed) -> Sample:
    if answer.timings:
        # This leaves out the `cache_n` tokens that came from the cache.
        computed, cached = answer.timings["prompt_n"], answer.timings.get("cache_n", 0)
        return Sample(computed if computed > cached else 0, answer.timings["prompt_ms"] / 1e3)
    if "prompt_tokens" not in answer.usage:
        raise Untestable("the server does not say how many tokens a prompt has")
    cached = (answer.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Sample(answer.usage["prompt_tokens"] - cached, answer.times[0])


def _of_generation(answer: _Streamed) -> Sample:
    if answer.timings:
        return Sample(answer.timings["predicted_n"], answer.timings["predicted_ms"] / 1e3)
    tokens = answer.usage.get("completion_tokens") or len(answer.times)
    seconds = answer.times[-1] - answer.times[0]
    if tokens > 2 and seconds < _BUFFERED * answer.times[-1]:
        raise Untestable("the server gives no timings, and sends a stream all at once")
    # The first piece starts the clock, and may hold several tokens.
    return Sample(tokens, seconds * len(answer.times) / max(len(answer.times) - 1, 1))


def _bytes_per_token(model: Resident) -> int:
    """0 unless the file that we can read is the one that the server has loaded."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        size = gguf.file_bytes(model.path) if os.path.isabs(model.path) else 0
        if size and _LEAST_WEIGHTS * size <= model.meta.get("size", 0) <= size:
            return gguf.bytes_per_token(model.path)
    return 0
