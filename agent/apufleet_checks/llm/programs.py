"""Runs a program on the host, in a container or behind a launcher, and ends it with the worker.

All that the far side needs is /bin/sh, and a view of the worker's scratch folder.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from apufleet_checks.cases import Untestable
from apufleet_checks.lifeline import FROM_OUTSIDE

# Killing a launcher such as `podman exec` leaves its program running. So a shell beside the program
# reads a FIFO that only the worker writes to, and kills the program when that closes. Opening it
# for writing first keeps the shell from blocking if the worker has gone already. LLAMA_ARG_*
# variables act as flags, and would change what is tested. So does the user's config.ini, which
# is hidden behind a folder of links to all else in ~/.config.
_SUPERVISOR = r"""
dir=$1 nice=$2; shift 2
[ -p "$dir/lifeline" ] || { echo "it does not see $dir" >&2; exit 1; }
exec 4<>"$dir/lifeline" 3<"$dir/lifeline" 4>&-
while [ "$1" != -- ]; do case $1 in *=) unset "${1%%=*}";; *) export "$1";; esac; shift; done; shift
set -f
for word in $(export -p); do
    case $word in LLAMA_ARG_*|LLAMA_API_KEY*|LLAMA_LOG_*) command unset "${word%%=*}";; esac
done
set +f
config=${XDG_CONFIG_HOME:-$HOME/.config}
if [ "${1##*/}" = llama-server ] && [ -f "$config/llama.cpp/config.ini" ]; then
    ln -s "$config"/* "$dir/config" && rm "$dir/config/llama.cpp"
    export XDG_CONFIG_HOME="$dir/config"
fi
end() {
    kill -STOP "$1"
    for file in /proc/"$1"/task/*/children; do
        children=; read -r children <"$file"
        for child in $children; do end "$child"; done
    done
    kill -KILL "$1"
}
{
    ulimit -c 0
    echo 1000 >/proc/self/oom_score_adj
    [ "$nice" -le 0 ] || renice -n "$nice" -p $$
} >/dev/null 2>&1
"$@" </dev/null >"$dir/out" 2>"$dir/log" 3<&- &
program=$!
{ read -r word <&3; end $program; } >/dev/null 2>&1 &
wait $program
echo $? >"$dir/status"
kill $! 2>/dev/null
exit 0
"""
_MAX_OUTPUT = 16 << 20
_LAST_WORDS = 400


class Program:
    def __init__(
        self, launcher: Sequence[str], scratch: Path, command: Sequence[str], env: Mapping[str, str]
    ) -> None:
        """Start it. `launcher` runs its further arguments. An empty value in `env` removes one."""
        self.name = Path(command[0]).name
        self._offsets = {"out": 0, "log": 0}
        self._launcher = launcher[0] if launcher else "/bin/sh"
        self.directory = Path(tempfile.mkdtemp(prefix="program-", dir=scratch))
        (self.directory / "config").mkdir()
        for folder in (self.directory, self.directory / "config"):
            shutil.copymode(scratch, folder)
        os.mkfifo(self.directory / "lifeline")
        self._lifeline = open(self.directory / "lifeline", "r+b", 0)  # noqa: SIM115
        # Made here, so that they are ours whichever user a container runs as.
        for name in ("out", "log", "status"):
            (self.directory / name).touch()
        settings = [self.directory, os.getpriority(os.PRIO_PROCESS, 0), *map("=".join, env.items())]
        shell = ["/bin/sh", "-c", _SUPERVISOR, "apufleet", *map(str, settings), "--"]
        try:
            with open(self.directory / "launcher", "wb") as output:
                self._process = subprocess.Popen(
                    [*launcher, *shell, *command],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
        except OSError as error:
            self._lifeline.close()
            raise Untestable(f"cannot run {self._launcher}: {error.strerror}") from None

    def has_ended(self, within: float = 0) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(within)
        return self._process.returncode is not None

    def kill(self) -> None:
        """Begin its end. `has_ended` says when that is over."""
        self._lifeline.close()

    def remove(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)

    def status(self) -> int:
        """Return the exit status of a program that has ended, which is 128 + N for signal N.

        If someone has killed it, the worker follows, and the agent counts the attempt as lost.
        """
        told, launcher = self._read("status").strip(), self._process.returncode
        status = int(told) if told else 128 - launcher if launcher < 0 else launcher
        if status - 128 in FROM_OUTSIDE:
            os.kill(os.getpid(), signal.SIGKILL)
        if not told:
            words = last_words(self._read("launcher")) or f"it exited with status {status}"
            raise Untestable(f"{self._launcher} did not run {self.name}: {words}")
        return status

    @property
    def out(self) -> str:
        return self._read("out")

    @property
    def log(self) -> str:
        """What it has written to stderr."""
        return self._read("log")

    def has_written(self) -> bool:
        """Whether it has new output, other than the lines that log our own requests."""
        new = b""
        for name, offset in self._offsets.items():
            with open(self.directory / name, "rb") as file:
                file.seek(offset)
                new += file.read()
                self._offsets[name] = file.tell()
        return any(line and b"log_server_r" not in line for line in new.splitlines())

    def _read(self, name: str) -> str:
        with open(self.directory / name, "rb") as file:
            return file.read(_MAX_OUTPUT).decode(errors="replace")


def last_words(output: str) -> str:
    return "; ".join(line.strip() for line in output.strip().splitlines()[-3:])[-_LAST_WORDS:]
