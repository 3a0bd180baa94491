"""One process, from /proc/PID/stat. proc_pid_stat(5) numbers the fields."""

from typing import NamedTuple

from apufleet_agent.telemetry.files import read_bytes


class ProcessStat(NamedTuple):
    zombie: bool
    # By a signal, such as SIGSTOP.
    stopped: bool
    parent: int
    group: int
    # Clock ticks of its own, and of the children that it has waited for.
    ticks: int
    children_ticks: int
    threads: int
    # In clock ticks since boot.
    start: int
    # The start and end addresses of its command line and of its environment. 0 if not shown.
    arguments: tuple[int, int]
    environment: tuple[int, int]


def read_process_stat(pid: int | str, proc: str = "/proc") -> ProcessStat | None:
    # Field 2 is the name, in brackets, which may hold anything.
    fields = (read_bytes(f"{proc}/{pid}/stat") or b"").rpartition(b")")[2].split()
    if len(fields) < 15:
        return None

    def field(number: int) -> int:
        return int(fields[number - 3]) if number - 3 < len(fields) else 0

    try:
        return ProcessStat(
            zombie=fields[0] == b"Z",
            stopped=fields[0] == b"T",
            parent=field(4),
            group=field(5),
            ticks=field(14) + field(15),
            children_ticks=field(16) + field(17),
            threads=field(20),
            start=field(22),
            arguments=(field(48), field(49)),
            environment=(field(50), field(51)),
        )
    except ValueError:
        return None
