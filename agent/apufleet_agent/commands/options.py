"""Options that several of the agent's commands take."""

import os
import socket
from pathlib import Path

import click

from apufleet import names, up_files
from apufleet.options import (
    Parsed,
    ProgramPath,
    UserPath,
)
from apufleet.state_dirs import SERVICE_AGENT, default_state_dir
from apufleet_agent.config.runtimes import parse_ollama, parse_server
from apufleet_agent.holds import files

name = click.option(
    "--name",
    type=Parsed("NAME", lambda text: names.check_name("host", text)),
    default=socket.gethostname,
    help="This host's name in the fleet; by default, its host name.",
)
python = click.option(
    "--python",
    type=ProgramPath(),
    help="An interpreter, or a virtual environment, that has your torch.",
)
llama_cpp = click.option(
    "--llama-cpp",
    type=UserPath(),
    metavar="DIR",
    help="The folder that has your llama-server and llama-bench.",
)
ollama = click.option(
    "--ollama",
    type=Parsed("URL", parse_ollama),
    help="A running Ollama on this host. Small models are added to it, and removed again.",
)
server = click.option(
    "--server",
    type=Parsed("URL", parse_server),
    help="A running llama-server on this host, or another server with OpenAI's API.",
)
root = click.option(
    "--root",
    type=UserPath(exists=True, file_okay=False),
    default="/",
    metavar="DIR",
    help="Read DIR/sys, DIR/proc and DIR/dev/kmsg in place of the host's.",
)
state_dir = click.option(
    "--state-dir",
    # Another user's can be entered, for holds, but not listed.
    type=UserPath(file_okay=False, readable=False),
    default=lambda: default_state_dir("agent"),
    metavar="DIR",
    help="For results, holds and kernel caches: ~/.local/state/apufleet/agent.",
)


def _agents_state_dir() -> Path:
    own = default_state_dir("agent")
    if _is_in_use(spare := up_files.spare_agent_dir()) and not _is_in_use(own):
        own = spare
    if not os.path.isdir(SERVICE_AGENT):
        return own
    return own if _is_in_use(own) and not _is_in_use(SERVICE_AGENT) else SERVICE_AGENT


def _is_in_use(state_dir: Path) -> bool:
    try:
        return files.is_locked(state_dir / files.WATCHER_LOCK)
    except OSError:
        # A monitoring daemon may hand its plugins a HOME that is closed to them.
        return False


# For the commands that look at an agent, or hold it off.
agents_state_dir = click.option(
    "--state-dir",
    type=UserPath(file_okay=False, readable=False),
    default=_agents_state_dir,
    metavar="DIR",
    help=f"The agent's: {SERVICE_AGENT} if it exists, unless only your own agent is running.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
