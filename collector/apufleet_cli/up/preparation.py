"""Finding the runtimes, and refusing bad options before anything is started or remembered."""

import subprocess
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from apufleet.errors import Exit, InvalidInput, Unavailable
from apufleet.printing.terminal import safe_lines
from apufleet_cli import daemons
from apufleet_cli.up.settings import Settings

_NOTHING = """\
found nothing to test: no torch in the active environment, and no llama-server on PATH.
Activate the environment that has your torch, or give one of these:
  --python ~/rocm-venv               a Python or a virtual environment with torch
  --llama-cpp ~/llama.cpp/build/bin  the folder with llama-server
  --ollama localhost:11434           a running Ollama
  --server localhost:8080            a running llama-server or vLLM
  --config FILE                      [runtimes.NAME] tables, as for a toolbox"""
_KINDS = {"--python": "torch", "--llama-cpp": "llama.cpp"}


class Survey(msgspec.Struct):
    """What `apufleet-agent survey` prints."""

    # What each runtime provides. Empty if none is named.
    kinds: list[str]
    # By option: why its torch or llama.cpp is not there.
    lacks: dict[str, str]
    # By option: what `apufleet-agent run` would find.
    found: dict[str, str]
    # Lines about the model servers that are running and are not runtimes.
    advice: list[str]
    # Those of this shell's that reach a worker.
    variables: dict[str, str]


class Prepared(NamedTuple):
    settings: Settings
    # Lines about what else could be watched.
    advice: list[str]
    variables: Mapping[str, str]


def prepare(settings: Settings, before: Settings) -> Prepared:
    """Complete the settings, or raise InvalidInput.

    A runtime that was there before and has gone is no error, since that is for `status` to say.
    """
    try:
        answer = _ask("apufleet_agent", "survey", *settings.flags())
    except InvalidInput as error:
        if settings.config and settings.config == before.config and settings.config in str(error):
            raise InvalidInput(f"{error}\n`--forget config` goes on without that file") from None
        raise
    survey = msgspec.json.decode(answer, type=Survey)
    new = {flag.partition("=")[0] for flag in {*settings.flags()} - {*before.flags()}}
    for flag in sorted(new & survey.lacks.keys()):
        raise InvalidInput(f"{flag}: {survey.lacks[flag]}")
    others = {flag: at for flag, at in survey.found.items() if _KINDS[flag] not in survey.kinds}
    if not survey.kinds:
        if not others:
            raise InvalidInput("\n".join([_NOTHING, *survey.advice]))
        settings = settings.changed({flag.removeprefix("--"): at for flag, at in others.items()})
        others = {}
    settings = settings.changed({"name": settings.name or settings.first_name()})
    if settings.receivers():
        check = ("notify-test", "--dry-run", "--config=/dev/stdin")
        _ask("apufleet_collector", *check, given=settings.collector_config())
    also = [f"There is also {_KINDS[flag]} in {at}: {flag} adds it." for flag, at in others.items()]
    return Prepared(settings, [*also, *survey.advice], survey.variables)


def _ask(module: str, *arguments: str, given: bytes = b"") -> bytes:
    """Return what the program prints, or raise its error as our own."""
    done = subprocess.run(
        daemons.command(module, *arguments),
        env=daemons.inherited(),
        input=given,
        capture_output=True,
    )
    if done.returncode:
        said = done.stderr.decode(errors="replace")
        text = "\n".join(safe_lines(said.partition("Error: ")[2] or said))
        raise (InvalidInput if done.returncode == Exit.USAGE else Unavailable)(text.strip())
    return done.stdout
