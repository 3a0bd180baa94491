"""A server with OpenAI's API and a model of the owner's, as what a worker tests."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import Any, cast

from apufleet_checks.cases import Failure, Plan, Trial, Untestable
from apufleet_checks.llm.llama_cpp import Device
from apufleet_checks.llm.servers import ledger, own_traffic, residents
from apufleet_checks.llm.servers.endpoint import Dropped, Refused, Trouble
from apufleet_checks.llm.servers.residents import LLAMA_SERVER, OTHER, ROUTER, SWAP, Resident
from apufleet_checks.llm.servers.served import Served

# A proxy answers 502 for a server that has died behind it.
_BROKEN = (HTTPStatus.INTERNAL_SERVER_ERROR, HTTPStatus.BAD_GATEWAY)
# These come with status 500 too, and are no fault of the stack.
_NO_FAULT = re.compile(
    r"context (size|length|shift)|KV cache|out of memory|failed to parse|utf-?8|logits computation"
    r"|not support|shutting down",
    re.IGNORECASE,
)
# It answers only between batches, and waiting for it gives no beat.
_SLOTS_SECONDS = 0.2
_UNKNOWN_PLACE = "whether it uses the GPU cannot be seen"


class ResidentServer(Served):
    @functools.cached_property
    def _kind(self) -> tuple[str, dict[str, Any]]:
        return residents.kind_of(self.endpoint)

    def identity(self) -> dict[str, str]:
        """A model counts only if it is the same whatever is loaded at the moment."""
        (kind, props), model = self._kind, self.model
        if kind in (LLAMA_SERVER, ROUTER):
            server = f"llama-server {props.get('build_info', '')}"
            model = os.path.basename(str(props["model_path"])) if kind == LLAMA_SERVER else model
        elif kind == SWAP:
            server = f"{SWAP} {self.endpoint.find('/api/version').get('version', '')}"
        else:
            models = residents.listing(self.endpoint)
            owners = {str(each.get("owned_by")) for each in models}
            name = "vllm" if "vllm" in owners else "OpenAI-compatible"
            server = f"{name} {self.endpoint.find('/version').get('version', '')}"
            model = model or (models[0]["id"] if name == "vllm" else "")
        found = {"server": server, "model": model}
        return {name: self.endpoint.quote(value) for name, value in found.items() if value}

    def open_devices(self, name: str, plan: Plan, beat: Callable[[], None]) -> Sequence[Device]:
        device = self.device(name, plan)
        if plan.on_gpu and self.process["uses_gpu"] is False:
            raise Untestable(
                f"the server runs on the CPU: {self.process['evidence']}. To test it there, ask "
                "for --device cpu"
            )
        self.resident()
        if self._kind[0] == LLAMA_SERVER and self._kind[1].get("endpoint_slots"):
            with ledger.amending(self.ledger) as entries:
                entries.has_slots = True
        return [device]

    @property
    def place(self) -> str:
        """What is known of where the model runs."""
        return str(self.process["evidence"] or _UNKNOWN_PLACE)

    def resident(self) -> Resident:
        return residents.find(self.endpoint, self._kind[0], self.model)

    def complete(self, model: Resident, request: Mapping[str, Any]) -> Any:
        with _judging_refusals():
            return self.endpoint.call(*self._completion(model, request), seconds=None)

    def stream(self, model: Resident, request: Mapping[str, Any]) -> Iterator[Any]:
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        with _judging_refusals():
            yield from self.endpoint.stream(*self._completion(model, {**request, **streaming}))

    def _completion(self, model: Resident, request: Mapping[str, Any]) -> tuple[str, Any]:
        kind = self._kind[0]
        if kind == SWAP:
            # It has no way to ask without loading, and a user may have swapped the model since.
            residents.find(self.endpoint, kind, model.name)
        usual = {
            "model": model.name,
            "temperature": 0,
            "seed": own_traffic.SEED,
            "ignore_eos": True,
        }
        if kind != OTHER:
            usual["cache_prompt"] = False
        return "/v1/completions" + "?autoload=false" * (kind == ROUTER), {**usual, **request}

    def sign_of_progress(self) -> object:
        if ledger.read(self.ledger).has_slots:
            with contextlib.suppress(Trouble):
                return self.endpoint.call("/slots", seconds=_SLOTS_SECONDS)
        return None


def of(trial: Trial) -> ResidentServer:
    return cast(ResidentServer, trial.plan.target)


def model_for(trial: Trial) -> Resident:
    """Return the loaded model, and say in the result what it is and where it runs."""
    server = of(trial)
    model = server.resident()
    trial.details |= {"model": server.endpoint.quote(model.name), "gpu": server.place}
    return model


@contextlib.contextmanager
def _judging_refusals() -> Iterator[None]:
    try:
        yield
    except Dropped as error:
        raise Failure(f"crashed, unless someone stopped it just then: {error}") from None
    except Refused as error:
        if error.status in _BROKEN and not _NO_FAULT.search(error.said):
            raise Failure(str(error)) from None
        raise
