"""Where `run` got a runtime from, by which later runs and `health` know it again.

Every venv that --python names is the runtime "default", so a name alone cannot tell them apart.
"""

import contextlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from apufleet.toml_files import read_toml
from apufleet_agent.config.runtimes import FLAGS_RUNTIMES, Flags, RuntimeConfig, load_runtimes
from apufleet_checks.catalogue import RUNNING_SERVERS, TORCH


class Origin(msgspec.Struct, frozen=True):
    name: str
    provides: str
    # Its path, image or URL.
    source: str
    # The option that takes `source`. Empty if a table of the config gave it.
    flag: str = ""
    config: str = ""

    @property
    def key(self) -> str:
        """What it is known by: its source if an option gave that, and otherwise its table."""
        where = self.source if self.flag else f"{self.name} in {self.config}"
        return f"{self.provides} {where}"

    @property
    def family(self) -> str:
        """What it shares with the runtimes that it may have replaced."""
        return self.provides if self.name in FLAGS_RUNTIMES else f"{self.provides} {self.name}"

    @property
    def options(self) -> list[str]:
        """The options of `run` that choose it."""
        config = ["--config", self.config] if self.config else []
        name = ["--runtime", self.name] if self.config else []
        return [*config, *name, *([self.flag, self.source] if self.flag else [])]

    def find(self) -> RuntimeConfig | None:
        """Return the runtime as it is configured now, or None if it has been removed.

        Raise InvalidInput if the config cannot be read.
        """
        if self.flag and self.provides not in RUNNING_SERVERS and _is_gone(self.source):
            return None
        path = Path(self.config)
        config = (path, read_toml(path)) if self.config and not _is_gone(self.config) else None
        if not self.flag:
            return _declared(config).get(self.name)
        flags: dict[str, Any] = {self.flag.removeprefix("--").replace("-", "_"): self.source}
        runtimes = load_runtimes(config, Flags(**flags)).values()
        given = (each for each in runtimes if each.flag == self.flag)
        return max(given, key=lambda each: each.source == self.source)


def origin_of(
    name: str, runtime: RuntimeConfig, config: tuple[Path, Mapping[str, Any]] | None
) -> Origin:
    path = str(config[0].absolute()) if config else ""
    if (declared := _declared(config).get(name)) and declared.source == runtime.source:
        return Origin(name, runtime.provides, runtime.source, "", path)
    source = _usual_name(runtime.source) if runtime.provides == TORCH else runtime.source
    return Origin(name, runtime.provides, source, runtime.flag, path)


def _declared(config: tuple[Path, Mapping[str, Any]] | None) -> dict[str, RuntimeConfig]:
    return load_runtimes(config, Flags()) if config and config[1].get("runtimes") else {}


def _usual_name(interpreter: str) -> str:
    """Return one path for a venv's python, python3 and python3.12."""
    path = os.path.abspath(shutil.which(interpreter) or interpreter)
    with contextlib.suppress(OSError):
        if os.path.samefile(plain := os.path.join(os.path.dirname(path), "python"), path):
            return plain
    return path


def _is_gone(path: str) -> bool:
    """Whether a path is known not to exist. One that is closed to this user may."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
