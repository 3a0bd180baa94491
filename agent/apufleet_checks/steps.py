"""Runs one check on one device, and reports each of its cases."""

from __future__ import annotations

import dataclasses
import importlib
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from apufleet_checks import switches
from apufleet_checks.cases import Case, Failure, Plan, Repro, Skip, Trial, Untestable
from apufleet_checks.channel import Channel
from apufleet_checks.judging import blame
from apufleet_checks.kernel_cache import CompiledCases
from apufleet_checks.patterns import matches
from apufleet_checks.targets import Opened, Target
from apufleet_checks.torch_target import Torch

# Keeps a result far below the agent's limit on the length of an event.
_MAX_TEXT = 8000


class _CheckEnded(Exception):
    """The rest of the check cannot run in this process."""


def run(
    step: dict[str, Any],
    channel: Channel,
    compiled: CompiledCases | None = None,
    target: Target | None = None,
) -> None:
    running = _Step(step, channel, compiled or CompiledCases(None), target or Torch({}))
    try:
        running.run()
    except _CheckEnded:
        running.tainted = True
    channel.send("done", tainted=running.tainted)


class _Step:
    def __init__(
        self, step: dict[str, Any], channel: Channel, compiled: CompiledCases, target: Target
    ) -> None:
        self._step = step
        self._target = target
        self._compiled = compiled
        self._channel = channel
        self._plan = Plan(
            params=step["params"],
            on_gpu=step["device"] != "cpu",
            seed=step["seed"],
            stall_limit=step["stall_limit"],
            gpu_budget=step["gpu_budget"],
            host_budget=step["host_budget"],
            gpu_uses_host_memory=step["gpu_uses_host_memory"],
            host=step["host"],
            variables=step["variables"],
            strict=step.get("strict", False),
            target=target,
            open_ended=step.get("open_ended", False),
            borrowed=step.get("borrowed", {}),
            switch=switches.BY_NAME.get(step.get("switch", "")),
            repro=Repro(**step["repro"]) if "repro" in step else None,
        )
        self._finished = {(case_id, device) for case_id, device in step["finished"]}
        self._done = self._total = 0
        # Of the GPU that is selected, so that the agent reads the right one's sensors.
        self._pci = ""
        # An exception may have left the stack in any state, so the next check gets a new process.
        self.tainted = False

    def run(self) -> None:
        target = self._target
        if target.loading_stage:
            with self._stage(target.loading_stage, role="first_use", starting=True, harmless=True):
                target.load(self._channel.beat)
        with self._stage("list-cases", harmless=True):
            cases = self._select(self._list_cases())
        self._total = len(cases)
        on_device = [case for case in cases if case.on_device]
        with target.during(self._plan):
            for case in cases:
                if not case.on_device:
                    self._try(case, None)
            if not on_device:
                return
            with self._stage("open-device", role="first_use"):
                opened = target.open_devices(self._step["device"], self._plan, self._channel.beat)
            self._total += len(on_device) * (len(opened) - 1)
            self._plan = dataclasses.replace(
                self._plan,
                time_limit=self._step["time_limit"] / len(opened),
                selected=[case.name for case in on_device],
            )
            for device in opened:
                with self._stage("open-device", role="first_use"):
                    device.select()
                    self._pci = device.pci_slot
                for case in on_device:
                    self._try(case, device)

    def _id(self, name: str) -> str:
        return f"{self._step['check']}/{name}"

    def _list_cases(self) -> list[Case]:
        module = self._target.repro_module if self._plan.repro else self._step["module"]
        try:
            listed = list(importlib.import_module(module).cases(self._plan))
            if not all(isinstance(case, Case) for case in listed):
                raise TypeError("cases(plan) must give apufleet_checks.cases.Case objects")
        except Exception as error:
            if isinstance(error, Failure | Skip | Untestable):
                raise
            if "source" not in self._step:
                raise Untestable(f"the check cannot list its cases: {error!r}") from error
            # A slip in a site's file, or a package that it lacks, says nothing of the stack.
            trace = "".join(traceback.format_exception(error, limit=-1)[1:]).strip()
            raise Untestable(f"the site's check cannot list its cases: {trace}") from None
        return listed

    def _select(self, cases: Iterable[Case]) -> list[Case]:
        listed = list(cases)
        if len({case.name for case in listed}) < len(listed):
            raise Untestable("the check gives two cases the same name")
        return [
            case
            for case in listed
            if (case.brief or not self._step["brief"])
            and matches(self._id(case.name), self._step["patterns"])
        ]

    def _announce(self, event: str, name: str, device: str, **facts: object) -> bool:
        """Tell the agent what comes next, and return whether it may run."""
        place = {"id": self._id(name), "device": device, "done": self._done, "total": self._total}
        self._channel.send(event, **place, **facts)
        return bool(self._channel.receive()["command"] == "go")

    @contextmanager
    def _stage(self, name: str, **facts: object) -> Iterator[None]:
        """Run a preparation, which is reported like a case only if it goes wrong.

        `starting` puts it under the worker's time to start, not the check's. A `harmless` one does
        not touch the GPU. `role` is as in the catalogue.
        """
        self._announce("stage", name, self._step["device"], **facts)
        try:
            yield
        except Exception as error:
            verdict, message, details = _judge(error)
            self._report(verdict, message, details, ended_check=True)
            raise _CheckEnded from None

    def _try(self, case: Case, device: Opened | None) -> None:
        where = device.name if device else self._step["device"]
        if (self._id(case.name), where) in self._finished:
            self._done += 1
            return
        compiling = case.compiles and (case.drawn or self._id(case.name) not in self._compiled)
        facts = {"drawn": case.drawn, "compiling": compiling, "brief": case.brief}
        if not self._announce("case", case.name, where, off_device=not device, **facts):
            self._done += 1
            return
        started = time.perf_counter()
        # A luckier draw is no recovery, so the seeds whose draws have failed go first.
        kept = self._step.get("kept_seeds", {}).get(self._id(case.name), []) if case.drawn else []
        # But a job that repeats one of them is there to show that very failure.
        own = [self._plan.seed]
        for seed in dict.fromkeys(own + kept if self._plan.seed in kept else kept + own):
            if kept:
                # So that a crash or a hang is put down to the right seed.
                self._channel.send("draw", seed=seed)
                self._channel.receive()
            plan = dataclasses.replace(self._plan, seed=seed)
            trial = Trial(plan, self._id(case.name), cast(Any, device), self._channel.beat)
            verdict, message = _verdict_of(case, trial, device)
            if verdict in ("FAIL", "ERROR"):
                trial.details |= {"kept_seed": str(seed)} if seed != self._plan.seed else {}
                break
        if compiling and verdict in ("PASS", "WARN"):
            self._compiled.add(self._id(case.name))
        raised = "traceback" in trial.details
        self.tainted |= raised or trial.taints
        broken = raised and device is not None and not device.still_works()
        self._report(
            verdict,
            message,
            trial.details,
            trial.timed,
            definition=trial.definition,
            measurements=trial.measurements,
            seconds=time.perf_counter() - started,
            ended_check=broken,
        )
        self._done += 1
        if broken:
            raise _CheckEnded

    def _report(
        self,
        verdict: str,
        message: str,
        details: dict[str, str],
        timed: tuple[float, float] | None = None,
        **more: object,
    ) -> None:
        result = {
            "verdict": f"VERDICT_{verdict}",
            "message": _storable(message),
            "details": {_storable(key): _storable(value) for key, value in details.items()},
            **more,
        }
        bounds = {"timed": timed} if timed else {}
        self._channel.send("result", result=result, pci=self._pci, **bounds)


def run_case(case: Case, trial: Trial, device: Opened | None) -> None:
    trial.plan.target.seed(trial.seed, device)
    with blame.skipping_unimplemented():
        case.run(trial)
    if device:
        # An asynchronous error must surface in the case that caused it.
        device.synchronize()


def _verdict_of(case: Case, trial: Trial, device: Opened | None) -> tuple[str, str]:
    try:
        run_case(case, trial, device)
    except Exception as error:
        verdict, message, details = _judge(error, trial.is_large)
        trial.details |= details
        return verdict, message
    if not trial.warnings:
        return "PASS", trial.message
    # A warning must not hide that the case did less than its whole work.
    cut_down = [trial.message] if trial.message.startswith(("scaled down", "in part")) else []
    return "WARN", "; ".join(trial.warnings + cut_down)


def _judge(error: Exception, is_large: bool = False) -> tuple[str, str, dict[str, str]]:
    """The verdict, message and details for whatever ended a case early."""
    if isinstance(error, Failure | Skip):
        return "FAIL" if isinstance(error, Failure) else "SKIP", str(error), {}
    trace = {"traceback": "".join(traceback.format_exception(error))[-_MAX_TEXT:]}
    if isinstance(error, Untestable):
        return "ERROR", str(error), trace if error.__cause__ else {}
    if blame.is_out_of_memory(error):
        # A device with no room for a small case has not been tested.
        return "SKIP" if is_large else "ERROR", f"out of memory: {blame.summary(error)}", {}
    if blame.is_ours(error):
        return (
            "ERROR",
            f"not tested, since apufleet's own code raised {blame.summary(error)}",
            trace,
        )
    return "FAIL", blame.summary(error), trace


def _storable(text: object) -> str:
    """Bounded, and free of what protobuf (lone surrogates) or PostgreSQL (NUL) refuses."""
    return str(text)[:_MAX_TEXT].encode(errors="replace").decode().replace("\0", "\ufffd")
