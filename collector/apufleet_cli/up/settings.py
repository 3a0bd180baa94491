"""What `apufleet up` remembers from one start to the next."""

import json
import socket
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from apufleet import up_files
from apufleet.errors import InvalidInput, Unavailable
from apufleet.names import COLLECTOR_HTTP_PORT, COLLECTOR_PORT, check_name
from apufleet.state_dirs import write_private
from apufleet.toml_files import read_toml

_RUNTIMES = ("python", "llama-cpp", "ollama", "server")
_Port = Annotated[int, msgspec.Meta(gt=0, lt=1 << 16)]
FORGETTABLE = (*_RUNTIMES, "device", "settle", "config", "notify")


class Settings(msgspec.Struct, frozen=True, rename="kebab"):
    """Each but `ports` is the option of that name. Empty means not given."""

    name: str = ""
    python: str = ""
    llama_cpp: str = ""
    ollama: str = ""
    server: str = ""
    device: str = ""
    settle: str = ""
    config: str = ""
    notify: tuple[str, ...] = ()
    # For gRPC and for the page. They are kept so that old links go on working.
    ports: tuple[_Port, _Port] = (COLLECTOR_PORT, COLLECTOR_HTTP_PORT)

    def __repr__(self) -> str:
        return "Settings(...)"

    def changed(self, given: Mapping[str, Any], forget: Collection[str] = ()) -> "Settings":
        """With these options set, and those forgotten. Both are named as in "llama-cpp"."""
        if both := sorted(given.keys() & set(forget)):
            raise InvalidInput(f"--{both[0]} and --forget {both[0]} conflict; give one of them")
        kept = {key: old for key, old in msgspec.to_builtins(self).items() if key not in forget}
        return msgspec.convert({**kept, **given}, Settings)

    def flags(self, *more: str) -> list[str]:
        """The agent's options for the runtimes, and these."""
        values = msgspec.to_builtins(self)
        keys = (*_RUNTIMES, "device", "config", *more)
        return [f"--{key}={values[key]}" for key in keys if values[key]]

    def receivers(self) -> tuple[str, ...]:
        """The URLs to notify, from the option and from the config. They hold secrets."""
        listed = self._in_config("notify") or []
        urls = listed if isinstance(listed, list) else [listed]
        if not all(isinstance(url, str) for url in urls):
            raise InvalidInput(f"{self.config}: notify: expected a list of URLs in quotes")
        return tuple(dict.fromkeys([*self.notify, *map(str, urls)]))

    def collector_config(self) -> bytes:
        """In TOML. It keeps the URLs off the collector's command line, which anyone can read."""
        return f"notify = {json.dumps(self.receivers(), ensure_ascii=False)}\n".encode()

    def first_name(self) -> str:
        try:
            return check_name("host", str(self._in_config("name") or socket.gethostname()))
        except InvalidInput as error:
            raise InvalidInput(f"{error}; give another with --name") from None

    def _in_config(self, key: str) -> object:
        return read_toml(Path(self.config)).get(key) if self.config else None


def _path() -> Path:
    return up_files.directory() / "settings.json"


def load() -> Settings:
    try:
        return msgspec.json.decode(_path().read_bytes(), type=Settings)
    except FileNotFoundError:
        return Settings()
    except OSError as error:
        raise Unavailable(f"cannot read {_path()}: {error.strerror}") from None
    except ValueError as error:
        raise InvalidInput(
            f"{_path()} is damaged ({error}); mend it, or delete it and give the options again"
        ) from None


def save(settings: Settings) -> None:
    write(_path(), msgspec.json.format(msgspec.json.encode(settings)) + b"\n")


def write(path: Path, content: bytes) -> None:
    """Write a file that only its owner can read, or raise Unavailable."""
    try:
        write_private(path, content)
    except OSError as error:
        raise Unavailable(f"cannot write {path}: {error.strerror}") from None
