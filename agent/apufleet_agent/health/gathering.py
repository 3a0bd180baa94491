"""Reads what `health` judges. It asks the GPU nothing, since a hung one would not answer."""

import contextlib
import os
import time
from pathlib import Path

import msgspec

from apufleet.errors import Unavailable
from apufleet.state_dirs import SERVICE_AGENT, default_state_dir
from apufleet_agent.health import faults, run_record, state, state_socket, without_collector
from apufleet_agent.health.assessment import Evidence, is_answering
from apufleet_agent.health.without_collector import LocalRuns
from apufleet_agent.holds import files
from apufleet_agent.telemetry.files import read_boot_id
from apufleet_agent.telemetry.gpus import find_gpus
from apufleet_agent.telemetry.kernel_log import KernelLog


def gather(state_dir: Path, root: Path, fresh: bool = False) -> Evidence:
    """With `fresh`, see whether a runtime has changed since `run` last used it."""
    saved = state_socket.ask(state_dir) or state.load(state_dir) or state.SavedState()
    running = files.is_locked(state_dir / files.WATCHER_LOCK)
    local, in_the_way = None, ""
    # An agent with a collector has this file from its start, and only that collector's jobs count.
    if not (running or os.path.exists(state_dir / state.FILE)):
        saved, local = _of_runs(state_dir, root, fresh)
    elif not running and os.path.exists(run_record.folder(state_dir) / run_record.FILE):
        in_the_way = str(state_dir / state.FILE)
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
    if local and saved.runtimes and not find_gpus(root):
        # With no GPU, there is no fault to miss.
        known = msgspec.structs.replace(known, blind="")
    now = time.time() + saved.clock_offset
    return Evidence(saved, known, running, this_boot, now, monotonic, log_now, in_the_way, local)


def _of_runs(state_dir: Path, root: Path, fresh: bool) -> tuple[state.SavedState, LocalRuns]:
    # The service of a plain exporter has a directory, but `run` uses the user's own.
    places = [state_dir, default_state_dir("agent")] if state_dir == SERVICE_AGENT else [state_dir]
    for place in places:
        try:
            if found := without_collector.read(place, root, fresh):
                return found
        except Unavailable as error:
            return state.SavedState(), LocalRuns(place, root, {}, problem=str(error))
    return state.SavedState(), LocalRuns(places[-1], root, {})
