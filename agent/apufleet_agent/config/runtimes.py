"""The agent's runtimes, from flags such as --python and the config's [runtimes.NAME] tables."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from apufleet.errors import InvalidInput, quoted
from apufleet.names import check_name
from apufleet.options import anchored
from apufleet.specs import parse_devices
from apufleet.toml_files import convert, read_toml
from apufleet_agent.config.local_urls import server_url
from apufleet_agent.telemetry.model_servers import USUAL_PORTS
from apufleet_checks.catalogue import LLAMA_CPP, OLLAMA, SERVER, TORCH

DEFAULT_RUNTIME = "default"
# An option's runtime has such a name with --name-by-kind, or if the default is of another kind.
KINDS_NAMES = (TORCH, "llama-cpp", "ollama", "server")
FLAGS_RUNTIMES = (DEFAULT_RUNTIME, *KINDS_NAMES)
_FLAGS = {TORCH: "--python", LLAMA_CPP: "--llama-cpp", OLLAMA: "--ollama", SERVER: "--server"}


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
    # The folder with llama-server and llama-bench: here, in the image or behind the launcher.
    llama_cpp: str = ""
    # A command that runs its further arguments elsewhere, such as `toolbox run -c NAME --`.
    launcher: tuple[str, ...] = ()
    # The URL of a running Ollama, or of another server with OpenAI's API.
    ollama: str = ""
    server: str = ""
    # Holds that server's API key.
    token_file: str = ""
    # The owner's model: a file for llama.cpp, and a name for a server.
    model: str = ""
    # Whether it is only being tried, and so counts towards no health.
    trial: bool = False

    @property
    def url(self) -> str:
        return self.ollama or self.server

    @property
    def provides(self) -> str:
        if self.url:
            return OLLAMA if self.ollama else SERVER
        return LLAMA_CPP if self.llama_cpp else TORCH

    @property
    def source(self) -> str:
        if self.launcher:
            return shlex.join([*self.launcher, self.llama_cpp])
        return self.url or self.image or self.llama_cpp or self.python

    @property
    def flag(self) -> str:
        """The option that takes `source`, if any can."""
        if self.image or self.launcher:
            return ""
        return _FLAGS[self.provides]

    @property
    def is_plain(self) -> bool:
        """Whether that option says all that there is to say of it."""
        return bool(self.flag) and not (self.env or self.model or self.token_file)


class Flags(NamedTuple):
    """The options that define runtimes. Each is a key of the config too."""

    python: Path | None = None
    llama_cpp: Path | None = None
    # For the runtimes that name none.
    device: str | None = None
    ollama: str | None = None
    server: str | None = None
    # None is then the default, so that each keeps its name and history when others come and go.
    by_kind: bool = False

    @property
    def name_any(self) -> bool:
        return bool(self.python or self.llama_cpp or self.ollama or self.server)


def parse_ollama(text: str) -> str:
    return server_url(text, USUAL_PORTS["ollama"]).removesuffix("/api")


def parse_server(text: str) -> str:
    return server_url(text, USUAL_PORTS["llama-server"])


def parse_device(text: str) -> str:
    first, *others = parse_devices(text)
    if others:
        raise InvalidInput(f"{quoted(text)} names several devices, and a runtime has one")
    return first


def load_runtimes(
    config: tuple[Path, Mapping[str, Any]] | None, flags: Flags, search: bool = False
) -> dict[str, RuntimeConfig]:
    """Return the runtimes by name, the default first.

    Where none is named, that is a Python. With `search`, it is whatever the user has.
    """
    runtimes = _from_file(*config) if config else {}
    if DEFAULT_RUNTIME in runtimes:
        runtimes = {DEFAULT_RUNTIME: runtimes[DEFAULT_RUNTIME], **runtimes}
    if not (runtimes or flags.name_any):
        flags = _found(flags) if search else flags._replace(python=Path(_usual_interpreter()))
    given = {}
    if flags.python:
        python = _interpreter(str(flags.python))
        name = TORCH if flags.by_kind else DEFAULT_RUNTIME
        given[name] = _given(runtimes.get(name), RuntimeConfig(python=python))
    for runtime in _not_torch(flags):
        is_default = (runtimes | given).get(DEFAULT_RUNTIME, runtime).provides == runtime.provides
        own_name = runtime.flag.removeprefix("--")
        name = DEFAULT_RUNTIME if is_default and not flags.by_kind else own_name
        given[name] = _given(runtimes.get(name), runtime)
    return {
        name: msgspec.structs.replace(runtime, device=runtime.device or flags.device or "")
        for name, runtime in sorted((given | runtimes | given).items(), key=lambda it: it[1].trial)
    }


def reread_runtimes(
    config: tuple[Path, Mapping[str, Any]] | None, flags: Flags
) -> dict[str, RuntimeConfig]:
    """Load the runtimes from the file as it is now. A flag or a variable still beats it."""
    if not config:
        return load_runtimes(None, flags)
    path, old = config
    new = read_toml(path)
    before, after = _flags_in(path, old), _flags_in(path, new)
    kept = (
        now if flag == was else flag for flag, was, now in zip(flags, before, after, strict=True)
    )
    return load_runtimes((path, new), Flags(*kept))  # type: ignore[arg-type]


def is_named(config: tuple[Path, Mapping[str, Any]] | None, flags: Flags) -> bool:
    """Whether anyone has named a runtime."""
    return bool(flags.name_any or (config and config[1].get("runtimes")))


def _flags_in(path: Path, tables: Mapping[str, Any]) -> Flags:
    text = {key.replace("-", "_"): str(value) for key, value in tables.items()}
    return Flags(
        python=Path(_program(text["python"], path)) if "python" in text else None,
        llama_cpp=Path(anchored(text["llama_cpp"], path)) if "llama_cpp" in text else None,
        device=parse_device(text["device"]) if "device" in text else None,
        ollama=parse_ollama(text["ollama"]) if "ollama" in text else None,
        server=parse_server(text["server"]) if "server" in text else None,
        by_kind=text.get("name_by_kind") == "True",
    )


def _not_torch(flags: Flags) -> Iterator[RuntimeConfig]:
    if flags.llama_cpp:
        yield RuntimeConfig(llama_cpp=_folder(os.path.abspath(flags.llama_cpp)))
    if flags.ollama:
        yield RuntimeConfig(ollama=flags.ollama)
    if flags.server:
        yield RuntimeConfig(server=flags.server)


def _given(declared: RuntimeConfig | None, given: RuntimeConfig) -> RuntimeConfig:
    """A flag replaces the path or URL of a runtime of its kind, and the whole of any other."""
    if declared and declared.flag == given.flag:
        key = given.flag.removeprefix("--").replace("-", "_")
        return msgspec.structs.replace(declared, **{key: getattr(given, key)})
    return given


def _found(flags: Flags) -> Flags:
    """Look for torch in the active environment, and for llama.cpp on PATH."""
    python, server = Path(_usual_interpreter()), shutil.which("llama-server")
    if not server:
        return flags._replace(python=python)
    return flags._replace(python=python if has_torch(python) else None, llama_cpp=Path(server))


def has_torch(python: Path) -> bool:
    code = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"
    # As for a worker. With -E, a wrapper could not set them either.
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    try:
        ran = subprocess.run(
            [python, "-c", code], capture_output=True, timeout=30, cwd="/", env=env
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return ran.returncode == 0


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
        table = {key.replace("llama-cpp", "llama_cpp"): value for key, value in table.items()}  # noqa: PLW2901
        if isinstance(launcher := table.get("launcher"), str):
            table["launcher"] = _words(launcher, f"{path}: {key}.launcher")
        runtime = convert(table, RuntimeConfig, path, key)
        try:
            runtimes[check_name("runtime", name)] = _checked(runtime, path)
        except InvalidInput as error:
            raise InvalidInput(f"{path}: {key}: {error}") from None
    return runtimes


def _words(command: str, where: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError as error:
        raise InvalidInput(f"{where}: {str(error).lower()}") from None


def _checked(runtime: RuntimeConfig, config: Path) -> RuntimeConfig:
    if "\\u0000" in msgspec.json.encode(runtime).decode():
        raise InvalidInput("a value has a NUL character")
    for name in runtime.env:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise InvalidInput(f"env: {quoted(name)} is not the name of a variable")
    changes: dict[str, Any] = {"device": runtime.device and parse_device(runtime.device)}
    if runtime.url:
        return msgspec.structs.replace(runtime, **changes, **_of_server(runtime, config))
    if runtime.token_file:
        raise InvalidInput("token_file is for a running server, which also needs ollama or server")
    if runtime.image:
        changes["engine"] = _program(runtime.engine or "docker", config)
    elif runtime.engine or runtime.arguments:
        raise InvalidInput("engine and arguments are for a container, which also needs an image")
    changes |= _of_llama_cpp(runtime, config) if runtime.llama_cpp else _of_torch(runtime, config)
    return msgspec.structs.replace(runtime, **changes)


def _of_torch(runtime: RuntimeConfig, config: Path) -> dict[str, Any]:
    if runtime.launcher or runtime.model:
        raise InvalidInput("launcher and model are for llama.cpp, which also needs llama_cpp")
    if runtime.image:
        return {"python": runtime.python or "python3"}
    if not runtime.python:
        raise InvalidInput(
            "needs python, the path of an interpreter, or image, for a container, "
            "or llama_cpp, the folder with llama-server, or ollama or server, a URL"
        )
    return {"python": _interpreter(_program(runtime.python, config))}


def _of_llama_cpp(runtime: RuntimeConfig, config: Path) -> dict[str, Any]:
    if runtime.python:
        raise InvalidInput("has both python and llama_cpp; give each a runtime of its own")
    if runtime.image and runtime.launcher:
        raise InvalidInput("has both image and launcher; llama.cpp can be in only one of them")
    launcher = runtime.launcher and (_program(runtime.launcher[0], config), *runtime.launcher[1:])
    return {
        # A toolbox shares the home directory. In an image, a path from the config means nothing.
        "llama_cpp": _folder(
            runtime.llama_cpp if runtime.image else anchored(runtime.llama_cpp, config)
        ),
        "launcher": launcher,
        "model": runtime.model and anchored(runtime.model, config),
    }


def _of_server(runtime: RuntimeConfig, config: Path) -> dict[str, Any]:
    key, parse = ("ollama", parse_ollama) if runtime.ollama else ("server", parse_server)
    for other in runtime.__struct_fields__:
        if getattr(runtime, other) and other not in (key, "token_file", "model", "device", "trial"):
            raise InvalidInput(
                f"has both {key} and {other}; a running server takes only model, token_file "
                "and device"
            )
    try:
        url = parse(runtime.url)
    except InvalidInput as error:
        raise InvalidInput(f"{key}: {error}") from None
    return {key: url, "token_file": runtime.token_file and anchored(runtime.token_file, config)}


def _folder(path: str) -> str:
    """Find llama.cpp's folder from that or from a program in it, or from the top of its build."""
    if os.path.basename(path) in ("llama-server", "llama-bench", "llama-cli"):
        return os.path.dirname(path) or "."
    places = (os.path.normpath(os.path.join(path, below)) for below in ("", "bin", "build/bin"))
    return next((each for each in places if os.path.isfile(f"{each}/llama-server")), path)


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
