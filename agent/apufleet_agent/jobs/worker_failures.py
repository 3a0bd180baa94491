"""What it means when a worker stops answering: whose fault it is, and what the case is told."""

import shlex
from dataclasses import dataclass

from apufleet import case_fields
from apufleet.quantities import format_duration
from apufleet.specs import Step
from apufleet.v1 import job_pb2
from apufleet.v1.job_pb2 import AttemptOutcome, JobSpec
from apufleet.v1.result_pb2 import (
    CASE_ROLE_FIRST_USE,
    VERDICT_ERROR,
    VERDICT_FAIL,
    CaseResult,
    Verdict,
)
from apufleet_agent.config.installation import Installation
from apufleet_agent.config.runtimes import FLAGS_RUNTIMES
from apufleet_agent.runtimes.runtime import Runtime
from apufleet_agent.runtimes.worker import Garbled, OutOfTime, Stalled, Worker


@dataclass(frozen=True)
class WorkerFailure:
    outcome: AttemptOutcome.ValueType
    message: str
    verdict: Verdict.ValueType
    details: dict[str, str]


def explain(
    error: Exception, worker: Worker, stall_limit: float, time_limit: float
) -> WorkerFailure:
    """Say how the worker failed. Call this before killing it, which would change its end."""
    details = {"stderr": worker.stderr} if worker.stderr else {}
    if isinstance(error, Stalled):
        message = f"hung: no progress for {format_duration(stall_limit)}, so it was killed"
        return WorkerFailure(job_pb2.ATTEMPT_OUTCOME_TIMED_OUT, message, VERDICT_FAIL, details)
    if isinstance(error, OutOfTime):
        message = (
            f"still making progress when its {format_duration(time_limit)} ran out; "
            "give a longer --timeout"
        )
        return WorkerFailure(job_pb2.ATTEMPT_OUTCOME_TIMED_OUT, message, VERDICT_ERROR, details)
    if isinstance(error, Garbled):
        message = f"the worker {error}, so it was killed"
        return WorkerFailure(job_pb2.ATTEMPT_OUTCOME_CRASHED, message, VERDICT_ERROR, details)
    if worker.signal:
        details["signal"] = worker.signal.name
    message = f"crashed: the worker {worker.fate}"
    return WorkerFailure(job_pb2.ATTEMPT_OUTCOME_CRASHED, message, VERDICT_FAIL, details)


def shows_device_unusable(step: Step, case: CaseResult) -> bool:
    """Whether every other check on the device would only end the same way."""
    troubled = case.ended_check and case.verdict in (VERDICT_FAIL, VERDICT_ERROR)
    first_use = troubled and case_fields.of(case).role == CASE_ROLE_FIRST_USE
    # Of several GPUs, those before the broken one can still be tested.
    return first_use and case.device in (step.device, "gpu:0")


def rerun_command(
    spec: JobSpec,
    step: Step,
    case: CaseResult,
    runtime: Runtime,
    installation: Installation,
    whole_check: bool,
) -> str:
    """Return the command that runs this case again on the host, with the same inputs."""
    command = ["apufleet-agent", "run", step.check, "--device", case.device]
    config = runtime.launcher.config
    by_flag = runtime.name in FLAGS_RUNTIMES and config.flag
    configured = not (by_flag and config.is_plain)
    if configured or "source" in installation.code_of(step.check):
        command += ["--config", str(installation.config or "AGENT.toml")]
    if configured:
        command += ["--runtime", runtime.name]
    # A flag may have replaced what the file gives the runtime.
    if by_flag:
        command += [config.flag, config.source]
    if not whole_check:
        command += ["--case", case.id]
    for key, value in sorted(spec.params.items()):
        if key.removeprefix(f"{step.check}.") in step.params:
            command += ["--param", f"{key}={value}"]
    for key, value in sorted(step.env.items()):
        command += ["--env", f"{key}={value}"]
    command += ["--strict"] * spec.strict
    return shlex.join([*command, "--seed", case.details.get("kept_seed", str(spec.seed))])


def untested(check: str, message: str) -> CaseResult:
    """Make the error for a check, or a part of the job such as its runtime, that cannot start."""
    return CaseResult(
        check=check, id=f"{check}/start", verdict=VERDICT_ERROR, message=message, ended_check=True
    )
