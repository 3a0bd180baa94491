"""One worker's share of an attempt: the steps that it runs before it exits or is killed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from google.protobuf.json_format import ParseDict, ParseError

from apufleet.parameters import Value, values_for
from apufleet.quantities import format_duration
from apufleet.specs import START_ALLOWANCE, TORCH, Step, can_run, timeout_seconds
from apufleet.v1.agent_pb2 import Offer
from apufleet.v1.job_pb2 import JobSpec, Progress
from apufleet.v1.result_pb2 import (
    VERDICT_ERROR,
    VERDICT_FAIL,
    VERDICT_PASS,
    VERDICT_WARN,
    CaseResult,
    CaseRole,
)
from apufleet_agent.config.installation import BARE, Installation
from apufleet_agent.doctor.facts import PROBE_CASES, Access, Host, Stack
from apufleet_agent.doctor.hints import hint_for
from apufleet_agent.jobs import failing_seeds
from apufleet_agent.jobs.preemption import Preemption
from apufleet_agent.jobs.run_telemetry import UNTIMED, Timing
from apufleet_agent.jobs.worker_failures import (
    WorkerFailure,
    explain,
    rerun_command,
    shows_device_unusable,
)
from apufleet_agent.reports import limits
from apufleet_agent.reports.journal import Journal
from apufleet_agent.runtimes.launchers import CannotStart
from apufleet_agent.runtimes.runtime import Runtime
from apufleet_agent.runtimes.worker import Exited, Garbled, OutOfTime, Stalled
from apufleet_checks.patterns import matches

# Generous, since MIOpen compiles a kernel for each new shape.
_MAX_STALL = 300
# A short --timeout bounds the checks, and must not turn torch's import into a hang.
_MIN_START = 30
_MIN_EXIT, _MAX_EXIT = 5, 30
_MAX_REASON = 500
# With no --timeout, this bounds each case that keeps showing progress, and nothing bounds a check.
_MAX_CASE = 1800


class Announcement(NamedTuple):
    """What the worker says of the case or stage that it is about to run."""

    # Cases of the step.
    done: int
    total: int
    compiling: bool
    # Whether it leaves the GPU alone.
    harmless: bool


class CaseRecorder(Protocol):
    """Where a worker session reports its cases."""

    async def about_to_run(self, case: CaseResult, announced: Announcement) -> bool:
        """Return whether the case may run. If not, it has been given its result."""

    async def finish(self, case: CaseResult, timing: Timing = UNTIMED) -> None: ...
    def record_failure(self, failure: WorkerFailure, case: CaseResult) -> None: ...


class Recorder(CaseRecorder, Protocol):
    """All that the work of an attempt needs of it."""

    offer: Offer
    journal: Journal
    progress: Progress
    preemption: Preemption

    @property
    def is_stopped(self) -> bool: ...

    def count_earlier(self, cases: list[CaseResult]) -> None: ...

    def record(self, case: CaseResult) -> None: ...

    def give_up(self, part: str, message: str) -> None: ...


def start_limit(spec: JobSpec) -> float:
    return min(max(timeout_seconds(spec), _MIN_START), START_ALLOWANCE)


class WorkerSession:
    def __init__(
        self,
        spec: JobSpec,
        runtime: Runtime,
        env: Mapping[str, str],
        recorder: CaseRecorder,
        installation: Installation = BARE,
        settings: Mapping[str, Any] = {},
    ) -> None:
        """`settings` are added to each step's."""
        self._settings = settings
        self.worker = runtime.new_worker(env)
        self.env = env
        self._spec = spec
        self._runtime = runtime
        self._recorder = recorder
        self._installation = installation
        self._timeout = timeout_seconds(spec)
        self._stall_limit = min(self._timeout / 2, _MAX_STALL)
        self._budget: dict[str, Any] = {}
        self._last_tested: CaseResult | None = None
        self._variables: dict[str, str] = {}
        self._dependents: Sequence[str] = ()
        # Where the doctor collects the results of a step.
        self._for_doctor: list[CaseResult] | None = None

    async def start(
        self, budget: dict[str, Any], journal: Path | None = None, background: bool = False
    ) -> dict[str, str]:
        """Return the variables that the worker got, or raise CannotStart."""
        self._budget = budget
        variables = await self.worker.start(start_limit(self._spec), journal, background)
        for name, value in self.env.items():
            if value and variables.get(name) != value:
                raise CannotStart(
                    f"the job sets {name}={value}, but the worker got "
                    f"{variables.get(name, 'nothing')}; something in the runtime overrides it"
                )
        self._variables = variables
        return variables

    async def examine(
        self,
        step: Step,
        finished: Sequence[CaseResult],
        at_rest: Mapping[str, Any],
        host: Host,
        root: Path,
        dependents: Sequence[str] = (),
    ) -> tuple[bool, Stack]:
        """Run a step that examines the host, and also return what the doctor's rules need.

        All that needs no torch is gathered first, so that a crash cannot take it away.
        """
        contained = self._runtime.container is not None
        self.worker.send(
            command="survey",
            root="/" if contained else str(root),
            render_nodes=list(host.render_nodes.values()),
        )
        survey = await self.worker.answer("survey", start_limit(self._spec))
        if problem := survey.get("problem"):
            raise CannotStart(problem)
        known = survey["access"] and (contained or host.has_device_nodes)
        access = Access(**survey["access"]) if known else None
        self._for_doctor = results = list(finished)
        try:
            fit = await self.run(step, finished, at_rest, dependents)
        finally:
            self._for_doctor = None
        variables = survey.get("variables", self._variables)
        return fit, Stack(survey["components"], variables, access, results)

    async def run(
        self,
        step: Step,
        finished: Sequence[CaseResult],
        host: Mapping[str, Any],
        dependents: Sequence[str] = (),
    ) -> bool:
        """Run one step, and return whether the worker is fit for another.

        `dependents` are the checks that will not run if this one finds the device unusable.
        """
        self._dependents = dependents
        patterns = list(self._spec.cases)
        if patterns and self._for_doctor is not None:
            patterns += PROBE_CASES
        kept = failing_seeds.FailingSeeds(
            self._installation.state_file(failing_seeds.FILE),
            self._runtime.name,
            step.device,
            self._runtime.description.fingerprint.digest,
        )
        self.worker.send(
            command="step",
            check=step.check,
            device=step.device,
            brief=step.brief,
            params=step.params,
            seed=self._spec.seed,
            patterns=patterns,
            finished=[(case.id, case.device) for case in finished],
            stall_limit=self._stall_limit,
            time_limit=self._timeout,
            open_ended=self._spec.open_ended,
            borrowed=self._borrowed(step),
            host=host,
            strict=self._spec.strict,
            kept_seeds=kept.seeds,
            **self._installation.code_of(step.check, self._runtime.description.provides),
            **self._budget,
            **self._settings,
        )
        case = _named(step, f"{step.check}/start", step.device)
        clock = self.worker.clock
        is_stage, left, started = True, 0, clock.now()
        check = self._installation.check(step.check)
        roles = {f"{check.name}/{name}": role for name, role in check.roles}
        # The seed of the draw that is running, if the case draws.
        seed: int | None = None
        # The check's own time begins once torch is imported.
        time_limit = start_limit(self._spec)
        stall_limit, deadline, starting = time_limit / 2, started + time_limit, True
        try:
            while (event := await self.worker.receive(deadline, stall_limit))["event"] != "done":
                if event["event"] == "draw":
                    seed = event["seed"]
                    self.worker.send(command="go")
                    continue
                if event["event"] == "result":
                    result = _with_result(case, event["result"])
                    if seed is not None:
                        kept.note(result, seed, as_configured=not step.env)
                        seed = None
                    timing = Timing(event.get("timed"), event.get("pci"))
                    await self._record(step, result, is_stage, left, timing)
                    case, is_stage = _named(step, f"{step.check}/between-cases", case.device), True
                    continue
                case, is_stage = (
                    _named(step, event["id"], event["device"]),
                    event["event"] != "case",
                )
                case.brief = event.get("brief", False)
                case.off_device = event.get("off_device", False)
                if role := event.get("role") or roles.get(case.id):
                    case.role = CaseRole.Value(f"CASE_ROLE_{role.upper()}")
                seed = self._spec.seed if event.get("drawn") else None
                left = event["total"] - event["done"] - (not is_stage)
                compiling, harmless = event.get("compiling", False), event.get("harmless", False)
                announced = Announcement(event["done"], event["total"], compiling, harmless)
                if not await self._recorder.about_to_run(case, announced):
                    case.ended_check = is_stage
                    await self._recorder.finish(case)
                    if is_stage:
                        return False
                    case, is_stage = _named(step, f"{step.check}/between-cases", case.device), True
                    seed = None
                    self.worker.send(command="skip")
                    continue
                started = clock.now()
                if starting and not event.get("starting"):
                    time_limit, stall_limit = self._timeout, self._stall_limit
                    deadline, starting = started + time_limit, False
                if self._spec.open_ended and not starting:
                    time_limit = max(_MAX_CASE, self._timeout)
                    deadline = started + time_limit
                self.worker.send(command="go")
        except (Exited, Garbled, Stalled, OutOfTime) as error:
            failure = explain(error, self.worker, stall_limit, time_limit)
            self._recorder.record_failure(failure, case)
            case.verdict, case.message, case.ended_check = failure.verdict, failure.message, True
            case.seconds = clock.now() - started
            case.details.update(failure.details)
            if seed is not None:
                kept.note(case, seed)
                if seed != self._spec.seed:
                    case.details["kept_seed"] = str(seed)
            await self._record(step, case, is_stage, left)
            return False
        return not event["tainted"]

    def _borrowed(self, step: Step) -> dict[str, tuple[str, dict[str, Value]]]:
        """Return the module and the parameters of each check whose cases this one runs."""
        provides, wanted = (
            self._spec.provides or TORCH,
            self._installation.check(step.check).borrows,
        )
        given = {key: value for key, value in self._spec.params.items() if key not in step.params}
        return {
            check.name: (
                self._installation.code_of(check.name, provides)["module"],
                values_for(check, given, step.device),
            )
            for check in (self._installation.catalogue().checks if wanted else ())
            if check.name in wanted and can_run(check, provides)
        }

    async def leave(self) -> None:
        """Ask the worker to exit. A hang or crash then earns a warning, as users meet it too."""
        seconds = min(max(self._stall_limit, _MIN_EXIT), _MAX_EXIT)
        left = await self.worker.leave(seconds)
        not_its_fault = self.worker.killed or self.worker.was_stopped
        if (last := self._last_tested) is None or self.worker.status == 0 or not_its_fault:
            return
        fate = self.worker.fate if left else f"hung for {format_duration(seconds)} and was killed"
        await self._recorder.finish(
            CaseResult(
                check=last.check,
                id=f"{last.check}/exit",
                device=last.device,
                variant=last.variant,
                verdict=VERDICT_WARN,
                message=f"at exit, with every result reported, the worker {fate}",
                details={"stderr": self.worker.stderr} if self.worker.stderr else {},
            )
        )

    async def _record(
        self, step: Step, case: CaseResult, is_stage: bool, left: int, timing: Timing = UNTIMED
    ) -> None:
        if case.ended_check and left > 0:
            case.details["not_run"] = (
                f"{left} later {'case' if left == 1 else 'cases'} of this check"
            )
        if self._dependents and shows_device_unusable(step, case):
            rest = "the rest of this check, and " * (left > 0)
            case.details["not_run"] = f"{rest}{', '.join(self._dependents)}, which need the device"
        if case.verdict == VERDICT_FAIL:
            case.details["rerun"] = rerun_command(
                self._spec, step, case, self._runtime, self._installation, is_stage
            )
            if "traceback" in case.details and self.worker.stderr:
                case.details["stderr"] = self.worker.recent_stderr()
        troubled = case.verdict in (VERDICT_FAIL, VERDICT_ERROR)
        if troubled and (hint := hint_for(case)):
            case.details.update({"hint": hint.advice, "source": hint.source})
        if self._for_doctor is not None:
            self._for_doctor.append(case)
            # The job did not select this case; it ran only for the doctor's rules.
            if not troubled and not matches(case.id, self._spec.cases):
                return
        if case.verdict in (VERDICT_PASS, VERDICT_WARN, VERDICT_FAIL):
            self._last_tested = case
        await self._recorder.finish(case, timing)


def _named(step: Step, case_id: str, device: str) -> CaseResult:
    return CaseResult(check=step.check, id=case_id, device=device, variant=step.variant)


def _with_result(case: CaseResult, result: dict[str, Any]) -> CaseResult:
    try:
        case.MergeFrom(ParseDict(result, CaseResult()))
    except ParseError as error:
        # Such as a measurement of the wrong type, from a site's check. A failure still counts.
        case.verdict = VERDICT_FAIL if result["verdict"] == "VERDICT_FAIL" else VERDICT_ERROR
        case.message = str(result.get("message") or "the case's result cannot be read")
        case.details["unreadable"] = str(error)[:_MAX_REASON]
    limits.mend(case)
    return case
