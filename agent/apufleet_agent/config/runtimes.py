"""The agent's runtimes, from --python and the [runtimes.NAME] tables of its config file."""

import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from apufleet.errors import InvalidInput, quoted
from apufleet.names import check_name
from apufleet.options import anchored
from apufleet.specs import parse_devices
from apufleet.toml_files import convert, read_toml

DEFAULT_RUNTIME = "default"


class RuntimeConfig(msgspec.Struct, frozen=True):
    # The interpreter: on the host, or inside the image.
    python: str = ""
    image: str = ""
    engine: str = ""
    # Passed to the engine's `run`, before the image.
    arguments: tuple[str, ...] = ()
    # Empty is the GPU if the host has one, and otherwise the CPU.
    device: str = ""
    env: dict[str, str] = {}


def parse_device(text: str) -> str:
    first, *others = parse_devices(text)
    if others:
        raise InvalidInput(f"{quoted(text)} names several devices, and a runtime has one")
    return first


def load_runtimes(
    config: tuple[Path, Mapping[str, Any]] | None, python: Path | None, device: str | None
) -> dict[str, RuntimeConfig]:
    """Return the runtimes by name, the default first. `device` serves those that name none."""
    runtimes = _from_file(*config) if config else {}
    default = runtimes.pop(DEFAULT_RUNTIME, None)
    if python:
        kept = default if default and not default.image else RuntimeConfig()
        default = msgspec.structs.replace(kept, python=_interpreter(str(python)))
    elif not default and not runtimes:
        default = RuntimeConfig(python=_usual_interpreter())
    return {
        name: msgspec.structs.replace(runtime, device=runtime.device or device or "")
        for name, runtime in {DEFAULT_RUNTIME: default, **runtimes}.items()
        if runtime
    }


def reread_runtimes(
    config: tuple[Path, Mapping[str, Any]] | None, python: Path | None, device: str | None
) -> dict[str, RuntimeConfig]:
    """Load the runtimes from the file as it is now. A flag or a variable still beats it."""
    if not config:
        return load_runtimes(None, python, device)
    path, old = config
    new = read_toml(path)

    def named(tables: Mapping[str, Any]) -> Path | None:
        return Path(_program(str(tables["python"]), path)) if "python" in tables else None

    if python == named(old):
        python = named(new)
    if device == old.get("device"):
        device = parse_device(str(new["device"])) if "device" in new else None
    return load_runtimes((path, new), python, device)


def _from_file(path: Path, tables: Mapping[str, Any]) -> dict[str, RuntimeConfig]:
    declared = tables.get("runtimes", {})
    if not isinstance(declared, dict) or not all(isinstance(t, dict) for t in declared.values()):
        raise InvalidInput(f"{path}: runtimes: give each runtime a table, as in [runtimes.rocm]")
    runtimes = {}
    for name, table in declared.items():
        key = f"runtimes.{name}"
        if isinstance(env := table.get("env"), dict):
            # People write HSA_ENABLE_SDMA = 0 without quotes.
            table = {**table, "env": {k: str(v) if type(v) is int else v for k, v in env.items()}}  # noqa: PLW2901
        runtime = convert(table, RuntimeConfig, path, key)
        try:
            runtimes[check_name("runtime", name)] = _checked(runtime, path)
        except InvalidInput as error:
            raise InvalidInput(f"{path}: {key}: {error}") from None
    return runtimes


def _checked(runtime: RuntimeConfig, config: Path) -> RuntimeConfig:
    if "\\u0000" in msgspec.json.encode(runtime).decode():
        raise InvalidInput("a value has a NUL character")
    for name in runtime.env:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise InvalidInput(f"env: {quoted(name)} is not the name of a variable")
    changes = {"device": runtime.device and parse_device(runtime.device)}
    if runtime.image:
        changes["python"] = runtime.python or "python3"
        changes["engine"] = _program(runtime.engine or "docker", config)
    elif runtime.engine or runtime.arguments:
        raise InvalidInput("engine and arguments are for a container, which also needs an image")
    elif runtime.python:
        changes["python"] = _interpreter(_program(runtime.python, config))
    else:
        raise InvalidInput("needs python, the path of an interpreter, or image, for a container")
    return msgspec.structs.replace(runtime, **changes)


def _program(text: str, config: Path) -> str:
    return anchored(text, config) if "/" in text else text


def _interpreter(text: str) -> str:
    """Find the interpreter for a file or a venv. Links are kept: a venv is found by its own."""
    if os.path.isdir(text):
        text = os.path.join(text, "bin/python")
    return os.path.abspath(text) if "/" in text else text


def _usual_interpreter() -> str:
    """Choose our own interpreter if it has torch, or else the one that a shell would start."""
    return sys.executable if importlib.util.find_spec("torch") else "python3"
