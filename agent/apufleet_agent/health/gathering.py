"""Reads what `health` judges. It opens no file of the GPU's driver, since any of those can hang."""

import contextlib
import time
from pathlib import Path

import msgspec

from apufleet_agent.health import faults, state, state_socket
from apufleet_agent.health.assessment import Evidence, is_answering
from apufleet_agent.holds import files
from apufleet_agent.telemetry.files import read_boot_id
from apufleet_agent.telemetry.kernel_log import KernelLog


def gather(state_dir: Path, root: Path) -> Evidence:
    saved = state_socket.ask(state_dir) or state.load(state_dir) or state.SavedState()
    running = files.is_locked(state_dir / files.WATCHER_LOCK)
    this_boot = running or saved.faults.boot_id == read_boot_id(root)
    known = saved.faults if this_boot else faults.Faults()
    monotonic = time.monotonic()
    if running and is_answering(saved, monotonic) and not known.blind:
        # The agent follows the log, with a capability that this user may lack.
        log_now = saved.log_time + monotonic - saved.beat
    else:
        with contextlib.closing(KernelLog(root)) as log:
            if events := log.read():
                known = faults.after_log(known, events)
            else:
                known = msgspec.structs.replace(known, blind=known.blind or log.problem)
            log_now = log.now()
    return Evidence(
        saved, known, running, this_boot, time.time() + saved.clock_offset, monotonic, log_now
    )
