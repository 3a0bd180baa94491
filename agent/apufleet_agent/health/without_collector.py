"""The state of a host that has no collector, from the record of its runs.

Each venv or folder has standings of its own, so that a pass in one ends no failure in another. Of
those that are one kind, only the one in use can leave the host untested or stale.
"""

import asyncio
import os
import secrets
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from apufleet.errors import InvalidInput, Unavailable, unknown
from apufleet.policy import health_reasons, standings
from apufleet.stacks import build_of
from apufleet.state_dirs import default_state_dir
from apufleet.v1.standing_pb2 import CASE_STATE_FAILED, HealthRecord
from apufleet_agent.config.origins import Origin
from apufleet_agent.config.runtimes import RuntimeConfig
from apufleet_agent.health import run_record
from apufleet_agent.health.run_record import RunRecord, Tested
from apufleet_agent.health.state import RuntimeStatus, SavedState
from apufleet_agent.runtimes.fingerprints import host_software
from apufleet_agent.runtimes.launchers import CannotStart
from apufleet_agent.runtimes.runtime import Runtime
from apufleet_agent.runtimes.worker import Killed
from apufleet_agent.telemetry.gpus import has_gpu

# A container's engine or a toolbox may have to start first.
_INVENTORY_SECONDS = 10


@dataclass(frozen=True)
class LocalRuns:
    """Where such a host's runs were made, and so the commands that change its health."""

    state_dir: Path
    root: Path
    # By the runtimes' names.
    origins: Mapping[str, Origin]
    in_use: Sequence[str] = ()
    # Why the record cannot be used.
    problem: str = ""

    def run_command(self, submit: str, runtime: str) -> str:
        """Return the local form of a reason's `apufleet submit` command."""
        origin = self.origins.get(runtime or next(iter(self.in_use), ""))
        arguments = health_reasons.arguments_of(submit) if submit else ["quick"]
        return self._command("run", *arguments, *(origin.options if origin else ()))

    def forget_command(self, runtime: str) -> str:
        return self._command("health", "--forget", runtime)

    def _command(self, *words: str) -> str:
        state_dir, root = self.state_dir.absolute(), self.root.absolute()
        places = ["--state-dir", str(state_dir)] * (state_dir != default_state_dir("agent"))
        places += ["--root", str(root)] * (root != Path("/"))
        return shlex.join(["apufleet-agent", *words, *places])


def read(state_dir: Path, root: Path, fresh: bool) -> tuple[SavedState, LocalRuns] | None:
    """Return None if nothing has run here. With `fresh`, see whether each runtime has changed."""
    runs = run_record.folder(state_dir)
    if not (record := run_record.load(runs)):
        return None
    configs = {each.origin.key: _config(each) for each in record.runtimes}
    present = [each for each in record.runtimes if configs[each.origin.key]]
    in_use = _in_use(present)
    named = _named([*in_use, *(e for e in present if e not in in_use and e.is_failing)], in_use)
    checks = frozenset().union(*(each.checks for each in named.values()))
    on_host, usual_device = host_software(root), "gpu" if has_gpu(root) else "cpu"
    found, runtimes = [], {}
    for name, each in named.items():
        components, problem = each.inventory.components, ""
        if each in in_use and fresh and (config := configs[each.origin.key]):
            components, problem = _components_now(each, config, state_dir, root)
        runtimes[name] = RuntimeStatus(
            device=each.device or usual_device,
            build=build_of(on_host | components),
            problem=problem,
            device_named=bool(each.device),
            lacks=checks - each.checks,
            in_use=each in in_use,
            trial=getattr(configs[each.origin.key], "trial", False),
        )
        found += [
            standing
            for standing in each.standings(name)
            if each in in_use or standings.groups(standing, CASE_STATE_FAILED)
        ]
    had_gpu = any(each.had_gpu for each in in_use)
    saved = SavedState(
        record=HealthRecord(standings=found, had_gpu=had_gpu).SerializeToString(),
        check_names=tuple(sorted(checks)),
        basic_checks=tuple(dict.fromkeys(c for each in in_use for c in each.basic_checks)),
        runtimes=runtimes,
        faults=record.faults,
    )
    origins = {name: each.origin for name, each in named.items()}
    return saved, LocalRuns(state_dir, root, origins, [n for n in named if runtimes[n].in_use])


def forget(local: LocalRuns, name: str) -> None:
    """Drop the standings of the runtime that `health` calls this, or that has this path."""
    runs = run_record.folder(local.state_dir)
    try:
        with run_record.locked(runs):
            record = run_record.load(runs) or RunRecord(())
            origin = local.origins.get(name)
            paths = (name, os.path.abspath(name), os.path.abspath(f"{name}/bin/python"))
            kept = [
                each
                for each in record.runtimes
                if (each.origin.key != origin.key if origin else each.origin.source not in paths)
            ]
            if len(kept) == len(record.runtimes):
                raise InvalidInput(unknown("runtime", name, local.origins))
            run_record.save(runs, RunRecord(tuple(kept), record.faults))
    except OSError as error:
        raise Unavailable(f"cannot write in {runs}: {error.strerror}") from None


def _config(tested: Tested) -> RuntimeConfig | str | None:
    """Return a runtime's config, or why that cannot be read, or None if it has been removed."""
    try:
        return tested.origin.find()
    except InvalidInput as error:
        return str(error)


def _in_use(present: Sequence[Tested]) -> list[Tested]:
    """Choose of each family the config's runtime, or else the last whose basic cases were run."""
    chosen: dict[str, Tested] = {}
    for each in sorted(present, key=lambda e: (e.origin.flag != "", -e.judged_at, -e.tried_at)):
        chosen.setdefault(each.origin.family, each)
    return [each for each in chosen.values() if each.tried_at] or list(chosen.values())


def _named(counted: Sequence[Tested], in_use: Sequence[Tested]) -> dict[str, Tested]:
    """Name the runtimes as one command would that had them all, and the rest by their paths."""

    def precedence(each: Tested) -> tuple[bool, bool, bool, str]:
        flag = each.origin.flag
        return each not in in_use, bool(flag), flag != "--python", each.origin.key

    named: dict[str, Tested] = {}
    for each in sorted(counted, key=precedence):
        origin = each.origin
        names = [origin.name, origin.flag.removeprefix("--")] if each in in_use else []
        names += [origin.source, origin.key]
        named[next(name for name in names if name and name not in named)] = each
    return named


def _components_now(
    tested: Tested, config: RuntimeConfig | str, state_dir: Path, root: Path
) -> tuple[dict[str, str], str]:
    """Return a runtime's own components, and any problem in reading them."""
    was = tested.inventory.components
    if isinstance(config, str):
        return was, config
    same = run_record.digest(config) == tested.settings
    if same and config.source == tested.origin.source and tested.inventory.is_current():
        return was, ""
    # The record names a program, which nobody but its owner should be made to start.
    if (run_record.folder(state_dir) / run_record.FILE).stat().st_uid != os.geteuid():
        return was, "it may have changed, which only the user who ran it can see"
    runtime = Runtime(tested.origin.name, config, root, state_dir / "cache", secrets.token_hex(8))
    try:
        now = asyncio.run(asyncio.wait_for(runtime.take_inventory(), _INVENTORY_SECONDS))
    except CannotStart as error:
        return was, runtime.explain(error)
    except (Killed, TimeoutError) as error:
        return was, str(error) or f"it gave no versions within {_INVENTORY_SECONDS} s"
    if not same:
        return now, ""
    # Cron and monitors lack the variables of the shell that the run was started from.
    versions = {name: value for name, value in now.items() if not name.startswith("env.")}
    return versions | {name: value for name, value in was.items() if name.startswith("env.")}, ""
