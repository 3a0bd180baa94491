"""The `llm-speed` check for Ollama, from its own timings."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from apufleet_checks.cases import MIB, Case, Plan, Skip, Trial, Untestable
from apufleet_checks.llm import gguf, models
from apufleet_checks.llm.servers import ledger, ollama, ollama_store, timed_requests
from apufleet_checks.llm.servers.endpoint import reading
from apufleet_checks.llm.servers.timed_requests import Sample

# An upload is written out in full, so this has 4 of Llama-2-7B's 32 layers: 460 MB, which is still
# far more than the GPU's caches hold.
_SLICE = replace(
    models.SPEED_MODELS["llama-7b"], name="llama-7b-4-layers", layers=4, vocabulary=512
)
# Llama-2-7B's KV cache for a token. Few models keep more than that.
_TOKEN_BYTES = MIB // 2
_CONTEXT_STEP = 256
# At a temperature of 0, a model that repeats one token is cut short by Ollama.
_SAMPLING = {"temperature": 1, "top_k": 20, "seed": 1}


def cases(plan: Plan) -> Iterator[Case]:
    if plan.target.model:
        return timed_requests.cases(plan, "own-model", _owners)
    model = plan.sized(_SLICE, models.SPEED_MODELS["small"])
    run = functools.partial(_synthetic, model)
    return timed_requests.cases(plan, model.name, run, brief=not plan.on_gpu)


def _synthetic(model: models.Model, phase: str, trial: Trial) -> None:
    server, context = ollama.of(trial), _context(trial, phase)
    threads = trial.plan.params["threads"]
    model = replace(model, context=max(model.context, context))
    options = {"num_ctx": context, "num_thread": threads, **ollama.placement(trial.plan.on_gpu)}
    with server.uploaded(model, trial, context * _TOKEN_BYTES * model.layers // 32) as name:
        request = {"model": name, "keep_alive": ollama.KEEP_ALIVE}
        tokens = _time(trial, phase, request, options, least_on_gpu=0.9)
    trial.definition += f" threads={threads}"
    if phase == "generate":
        with tempfile.TemporaryDirectory(dir=server.settings["scratch"]) as directory:
            models.write(model, path := Path(directory) / "model.gguf")
            timed_requests.require_possible(trial, tokens, gguf.bytes_per_token(path))


def _owners(phase: str, trial: Trial) -> None:
    """There is no ceiling, since Ollama does not say whether it drafts tokens."""
    server = ollama.of(trial)
    name, stored = _stored(server)
    with ledger.amending(server.ledger) as entries:
        entries.used.append(name)
    with _loaded(server, name, stored, phase, trial) as (request, options):
        _time(trial, phase, {"model": name, **request}, options, least_on_gpu=0)
        share = server.share_on_gpu(name)
    place = f", {share:.0%} on the GPU" if 0 < share < 1 else ""
    trial.message = "; ".join(filter(None, [trial.message, name + place]))
    trial.definition += f" model={name} digest={str(stored.get('digest'))[:12]}"


def _stored(server: ollama.Ollama) -> tuple[str, Mapping[str, Any]]:
    stored = ollama_store.listed(server.endpoint, "/api/tags")
    spellings = (server.model.lower(), f"{server.model.lower()}:latest")
    if not (name := next((each for each in stored if each.lower() in spellings), "")):
        raise Untestable(f"Ollama has no model {server.model}, and none is pulled for a test")
    if stored[name].get("remote_host"):
        raise Untestable(f"{name} runs on another host, so it says nothing of this one")
    return name, stored[name]


@contextlib.contextmanager
def _loaded(
    server: ollama.Ollama, name: str, stored: Mapping[str, Any], phase: str, trial: Trial
) -> Iterator[tuple[dict[str, Any], dict[str, int]]]:
    """Give what a request needs, and its options. A resident is asked just as it is loaded."""
    if resident := ollama_store.residents(server.endpoint).get(name):
        if not (options := ollama_store.options_of(resident)):
            raise Skip(f"this Ollama does not show the context of {name}, so it might be reloaded")
        server.require_on(name, trial.plan.on_gpu, least=0)
        yield {}, options
        return
    context = _context(trial, phase)
    with reading("Ollama's /api/tags"):
        size = int(stored["size"]) + context * _TOKEN_BYTES
    with server.room_for(size, trial):
        with ledger.amending(server.ledger) as entries:
            entries.loaded.append(name)
        options = {"num_ctx": context, **ollama.placement(trial.plan.on_gpu)}
        yield {"keep_alive": ollama.KEEP_ALIVE}, options


def _context(trial: Trial, phase: str) -> int:
    tokens: int = trial.plan.params[phase] + 2 * timed_requests.MARGIN
    return (tokens // _CONTEXT_STEP + 1) * _CONTEXT_STEP


def _time(
    trial: Trial,
    phase: str,
    request: Mapping[str, Any],
    options: Mapping[str, int],
    least_on_gpu: float,
) -> int:
    server = ollama.of(trial)

    def ask(prompt: str, predict: int) -> Sample:
        every = {**options, **_SAMPLING, "num_predict": predict}
        generate = functools.partial(
            server.generate, {**request, "prompt": prompt, "options": every}
        )
        (answer,) = server.together([generate], trial.beat)
        server.require_on(request["model"], trial.plan.on_gpu, least_on_gpu)
        # Ollama counts cached tokens too, so only the nonce keeps this figure true.
        key = "prompt_eval" if predict == 1 else "eval"
        with reading("Ollama's timings"):
            return Sample(
                int(answer.get(f"{key}_count", 0)), answer.get(f"{key}_duration", 0) / 1e9
            )

    return timed_requests.measure(trial, phase, ask, options["num_ctx"])
