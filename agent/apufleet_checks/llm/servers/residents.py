"""Finds the model that a server has loaded, by questions that load and wake none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode

from apufleet_checks.cases import Untestable
from apufleet_checks.llm.servers.endpoint import Endpoint, Trouble, reading

LLAMA_SERVER, ROUTER, SWAP, OTHER = "llama-server", "router", "llama-swap", "other"
# LM Studio and Lemonade list every model on disk, and load the one that a request names.
_LOAD_ON_DEMAND = ("organization_owner", "lemonade")


@dataclass(frozen=True)
class Resident:
    name: str
    # As /v1/models gives them, if it does: the size, the number of weights and so on.
    meta: Mapping[str, Any] = field(default_factory=dict)
    # The tokens that one request may have, and the model's file as the server sees it.
    context: int | None = None
    path: str = ""


def kind_of(server: Endpoint) -> tuple[str, dict[str, Any]]:
    """Return the kind of server, and its /props if it is llama.cpp's."""
    # First, since llama-swap may pass /props on to a model.
    if "running" in server.find("/running"):
        return SWAP, {}
    if "model_path" in (props := server.find("/props")):
        return ROUTER if props["model_path"] == "none" else LLAMA_SERVER, props
    if "models" in server.find("/api/ps"):
        raise Trouble(f"{server.url} is Ollama, or like it; name it as `ollama`, not as a `server`")
    return OTHER, {}


def listing(server: Endpoint) -> list[dict[str, Any]]:
    with reading(f"{server.url}/v1/models"):
        return [{**each, "id": str(each["id"])} for each in server.call("/v1/models")["data"] or ()]


def find(server: Endpoint, kind: str, wanted: str) -> Resident:
    """Return the model to ask, or raise if asking would load one."""
    with reading(f"what {server.url} says of its models"):
        if kind == SWAP:
            running = server.call("/running")["running"] or ()
            ready = [{"id": each["model"]} for each in running if each["state"] == "ready"]
            return Resident(_choose(ready, wanted)["id"])
        models = listing(server)
        if kind == OTHER:
            return _of_other(models, wanted)
        if kind == ROUTER:
            model = _choose(
                [each for each in models if each["status"]["value"] == "loaded"], wanted
            )
            props = server.call(f"/props?{urlencode({'model': model['id'], 'autoload': 'false'})}")
        else:
            # It answers to any name.
            model, props = _choose(models, ""), server.call("/props")
        if props.get("is_sleeping"):
            raise Untestable(f"{model['id']} is asleep, and no model is woken for a test")
        context = props.get("default_generation_settings", {}).get("n_ctx")
        return Resident(model["id"], model.get("meta") or {}, context, props.get("model_path", ""))


def _of_other(models: Sequence[Mapping[str, Any]], wanted: str) -> Resident:
    # vLLM lists its adapters beside their model.
    whole = [each for each in models if each["id"] == wanted or not each.get("parent")]
    on_demand = any(each.get("owned_by") in _LOAD_ON_DEMAND for each in whole)
    if not wanted and (on_demand or len(whole) > 1):
        raise Untestable(
            "the server does not say which of its models is loaded, and none is loaded for a "
            "test; name one that always is as the runtime's `model`"
        )
    model = _choose(whole, wanted)
    return Resident(model["id"], context=model.get("max_model_len"))


def _choose(loaded: Sequence[Mapping[str, Any]], wanted: str) -> Mapping[str, Any]:
    ordered = sorted(loaded, key=lambda each: str(each["id"]))
    for each in ordered:
        if wanted in ("", each["id"], *each.get("aliases", ())):
            return each
    if not loaded:
        raise Untestable("the server has no model loaded, and none is loaded for a test")
    names = ", ".join(each["id"] for each in ordered[:5])
    raise Untestable(f"the server has {names} and not {wanted}, and none is loaded for a test")
