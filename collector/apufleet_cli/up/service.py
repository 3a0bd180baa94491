"""`apufleet up` as a systemd user service."""

import getpass
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

from apufleet import up_files
from apufleet.errors import InvalidInput, Unavailable
from apufleet.printing.terminal import safe_lines
from apufleet_cli import daemons
from apufleet_cli.up.settings import write

NAME = "apufleet-up.service"
# Beside those that reach a worker: for apufleet itself, container engines and notifications.
_ALSO_KEPT = re.compile(
    r"PYTHONPATH|VIRTUAL_ENV|CONDA_PREFIX|TZ|(CONTAINERS?|DOCKER)_\w+|DBX_CONTAINER_MANAGER"
    r"|XDG_(CONFIG|DATA)_HOME|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE|(?i:(https?|all|no)_proxy)"
)
# The manager sets the first three, and a shell's TMPDIR may go with its session.
_NOT_KEPT = ("HOME", "USER", "LOGNAME", "TMPDIR")
_UNIT = """\
# Written by `apufleet up --install`, which replaces it.
# Make your own changes with `systemctl --user edit apufleet-up`.
[Unit]
Description=apufleet up: checks of this machine's GPU stack

[Service]
Type=notify
ExecStart={command}
{environment}
TimeoutStartSec=300
Restart=on-failure
RestartSec=30
# The agent stops its worker itself, and so knows that the stack did not crash.
KillMode=mixed
# If memory runs out the worker is killed first, which must not end the rest.
OOMPolicy=continue
# There is no sandbox, since rootless Podman and toolbox need setuid programs and namespaces.

[Install]
WantedBy=default.target
"""


def unit_path() -> Path:
    base = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(base, "systemd/user", NAME).absolute()


def environment(of_workers: Mapping[str, str]) -> dict[str, str]:
    """The variables of this shell that the service keeps."""
    kept = {name: value for name, value in os.environ.items() if _ALSO_KEPT.fullmatch(name)}
    kept |= {name: value for name, value in of_workers.items() if name not in _NOT_KEPT}
    return dict(sorted(kept.items()))


def unit(command: list[str], variables: Mapping[str, str]) -> str:
    if re.search(r"""[$"'\\\x00-\x1f]""", command[0]):
        # systemd takes no program with these in its path.
        command = ["/bin/sh", "-c", 'exec "$0" "$@"', *command]
    return _UNIT.format(
        command=" ".join(_quoted(word.replace("$", "$$")) for word in command),
        environment="\n".join(
            f"Environment={_quoted(f'{name}={value}')}" for name, value in variables.items()
        ),
    )


def _quoted(text: str) -> str:
    """As one word of a unit file: see systemd.syntax(7)."""
    if re.search("[\ud800-\udfff]", text):
        raise InvalidInput(f"{text.partition('=')[0]!a} is not valid UTF-8, which systemd needs")
    text = re.sub(r'["\\]', r"\\\g<0>", text).replace("%", "%%")
    text = re.sub(r"[\x00-\x1f\x7f]", lambda match: f"\\x{ord(match[0]):02x}", text)
    return text if re.fullmatch(r"[\w/.-]+", text) else f'"{text}"'


def main_pid() -> int:
    """The service's process, or 0. Raises Unavailable if this user has no service manager."""
    try:
        return int(_systemctl("show", "--property=MainPID", "--value", NAME).strip() or 0)
    except Unavailable as error:
        raise Unavailable(
            f"cannot reach a systemd user manager, so nothing was changed. {error}\n"
            "Log in as this user on the host, rather than through su, sudo or a container. "
            "Without systemd, run plain `apufleet up`."
        ) from None


def install(variables: Mapping[str, str]) -> None:
    """Write the unit and start it. Returns once it is ready."""
    state_home = {"XDG_STATE_HOME": str(up_files.directory().parents[1])}
    text = unit(daemons.command("apufleet_cli", "up"), {**variables, **state_home})
    # A proxy's address may hold a password.
    write(unit_path(), text.encode())
    _systemctl("daemon-reload")
    # By its path, since the manager may have another XDG_CONFIG_HOME.
    _systemctl("enable", str(unit_path()))
    try:
        _systemctl("restart", NAME)
    except Unavailable as error:
        cause = _run("journalctl", "--user", "--unit", NAME, "--lines=20", "--output=cat").stdout
        lines = safe_lines(cause) if cause.strip() else [str(error)]
        raise Unavailable("\n  ".join(["the service did not start:", *lines])) from None


def put_back(text: bytes | None) -> None:
    """Undo an `install` that failed, given the unit that was there before."""
    if text is None:
        uninstall()
    else:
        write(unit_path(), text)
        _systemctl("daemon-reload")
        _systemctl("restart", "--no-block", NAME)


def uninstall() -> None:
    # It fails for a unit that was never loaded, which is then not running either.
    _run("systemctl", "--user", "stop", NAME)
    _run("systemctl", "--user", "reset-failed", NAME)
    _run("systemctl", "--user", "disable", NAME)
    unit_path().unlink(missing_ok=True)
    _systemctl("daemon-reload")


def lingers() -> bool:
    """Whether this user's services run while they are logged out."""
    return Path("/var/lib/systemd/linger", getpass.getuser()).exists()


def _systemctl(*arguments: str) -> str:
    done = _run("systemctl", "--user", *arguments)
    if done.returncode:
        raise Unavailable(f"systemctl {arguments[0]}: {' '.join(safe_lines(done.stderr)).strip()}")
    return done.stdout


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, "", str(error.strerror))
