"""`apufleet-agent doctor`: examines the host, and then each runtime through a worker."""

import asyncio
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from apufleet import specs
from apufleet.printing import words
from apufleet.quantities import format_size
from apufleet.v1.doctor_pb2 import Diagnosis, DoctorFinding, Examination
from apufleet.v1.job_pb2 import JobSpec
from apufleet.v1.result_pb2 import VERDICT_ERROR, VERDICT_FAIL, VERDICT_PASS, CaseResult
from apufleet.verdicts import worst
from apufleet_agent.config import catalogue
from apufleet_agent.doctor import evaluation, log_rules
from apufleet_agent.doctor.facts import PROBE_CASES, Host, Stack
from apufleet_agent.doctor.host_facts import read_host
from apufleet_agent.doctor.rules import AMD_GUIDE, Evaluation, storable
from apufleet_agent.health import incident_words
from apufleet_agent.health.assessment import Evidence
from apufleet_agent.jobs.host_info import memory_budget
from apufleet_agent.jobs.run_telemetry import UNTIMED, Timing
from apufleet_agent.jobs.session import Announcement, WorkerSession
from apufleet_agent.jobs.worker_failures import WorkerFailure
from apufleet_agent.runtimes.launchers import CannotStart
from apufleet_agent.runtimes.runtime import Runtime
from apufleet_agent.runtimes.worker import Killed
from apufleet_agent.telemetry.sampler import Sampler
from apufleet_checks.catalogue import LLAMA_CPP, RUNNING_SERVERS, TORCH

_NO_TORCH = "no torch: telemetry needs none; to run checks, name one with --python"
_CHOSEN = {TORCH: "this is the Python at hand", LLAMA_CPP: "its llama-server is on PATH"}


class _Unrecorded:
    """A recorder that keeps nothing, since the results come back in the Stack."""

    async def about_to_run(self, case: CaseResult, announced: Announcement) -> bool:
        return True

    async def finish(self, case: CaseResult, timing: Timing = UNTIMED) -> None: ...
    def record_failure(self, failure: WorkerFailure, case: CaseResult) -> None: ...


async def diagnose(
    sampler: Sampler,
    runtimes: Sequence[Runtime],
    timeout: float,
    evidence: Evidence,
    declared: Collection[str] = (),
    guessed: bool = False,
) -> Diagnosis:
    """Examine the host and each runtime. Raise InvalidInput for a timeout unfit for a job.

    `declared` have tables in the config. With `guessed`, nobody has named any runtime.
    """
    configs = [runtime.launcher.config for runtime in runtimes]
    paths = [config.env.get("ROCM_PATH", "") for config in configs if not config.image]
    host = await asyncio.to_thread(read_host, sampler, rocm_paths=paths)
    examination = Examination(summary=map(storable, _describe_host(host)))
    if not (host.kernel or host.sample.host_memory or host.sample.gpus or host.drivers):
        examination.problem = storable(f"{sampler.root} has no sys or proc that can be read")
    on_cpu = all(runtime.description.device == "cpu" for runtime in runtimes)
    evaluated = evaluation.on_host(host)
    if on_cpu:
        evaluated.soften()
    # A GPU that is dead takes a reboot, whatever the runtimes use.
    if host.drivers or host.sample.gpus:
        evaluated.consult(log_rules.RULES, [("host", _read_log(host, evidence))])
    diagnosis = Diagnosis(host=_conclude(examination, evaluated, on_cpu=False))
    for runtime in runtimes:
        examined = await _examine(
            runtime, sampler, host, timeout, runtime.name in declared, guessed
        )
        diagnosis.runtimes.append(examined)
    diagnosis.verdict = worst(part.verdict for part in (diagnosis.host, *diagnosis.runtimes))
    return diagnosis


def _read_log(host: Host, evidence: Evidence) -> log_rules.LogFacts:
    events, faults, now = host.sample.kernel_events, evidence.faults, evidence.log_now
    return log_rules.LogFacts(
        faults=incident_words.lasting(faults, now),
        incidents=incident_words.worth_a_warning(events, faults, now) if events else [],
        blind="" if events else faults.blind or "the kernel's log cannot be read",
    )


async def _examine(
    runtime: Runtime, sampler: Sampler, host: Host, timeout: float, needs_torch: bool, guessed: bool
) -> Examination:
    described = runtime.description
    on_cpu = described.device == "cpu"
    examination = Examination(name=runtime.name, device=described.device)
    examination.summary.append(described.source)
    if guessed:
        why = _CHOSEN[described.provides]
        examination.summary.append(f"chosen since no runtime is named, and {why}")
    stack = None
    try:
        stack = replace(await _probe(runtime, sampler, host, timeout), needs_torch=needs_torch)
    except CannotStart as error:
        if guessed and described.provides == TORCH:
            examination.summary.extend([runtime.explain(error), _NO_TORCH])
            return _conclude(examination, Evaluation(), on_cpu)
        examination.problem = runtime.explain(error)
    except Killed as error:
        examination.problem = str(error)
    is_server = described.provides in RUNNING_SERVERS
    evaluated = evaluation.on_runtime(host, stack, described.provides)
    if stack:
        describe = _describe_llama if stack.is_llama else _describe_torch
        versions = words.stack(stack.components) if is_server else describe(stack)
        examination.summary.extend(map(storable, (versions, *_describe_devices(stack))))
        troubles = [c for c in stack.results if c.verdict in (VERDICT_FAIL, VERDICT_ERROR)]
        # A host that only exports telemetry is none the worse for having no torch.
        if troubles and stack.version(described.provides):
            case = troubles[0]
            account = f"{case.id.removeprefix('probe/')} on {case.device}: {case.message}"
            if case.verdict == VERDICT_FAIL and not on_cpu:
                evaluated.findings.insert(0, _breakdown(case, account))
            else:
                examination.problem = account
    return _conclude(examination, evaluated, on_cpu)


async def _probe(runtime: Runtime, sampler: Sampler, host: Host, timeout: float) -> Stack:
    asked = JobSpec(checks=["probe"], cases=PROBE_CASES, runtime=runtime.name)
    asked.timeout.FromMilliseconds(round(timeout * 1000))
    spec = specs.resolve(asked, catalogue.describe(), [runtime.description])
    (step,) = specs.steps(spec, catalogue.describe())
    if runtime.container:
        # Otherwise the engine would begin to pull gigabytes.
        await runtime.container.image_id(None)
    session = WorkerSession(spec, runtime, {}, _Unrecorded())
    try:
        await session.start(await asyncio.to_thread(memory_budget, sampler))
        fit, stack = await session.examine(step, (), {}, host, sampler.root)
        if fit:
            await session.leave()
        return stack
    finally:
        await session.worker.kill()


def _breakdown(case: CaseResult, account: str) -> DoctorFinding:
    """Make a finding of a failed probe case. A job reports the case itself instead."""
    advice = f"Deal with any other problem first. For the details, run: {case.details['rerun']}"
    return DoctorFinding(
        id="first-kernel",
        severity=VERDICT_FAIL,
        evidence=account,
        fix=f"{case.details.get('hint', '')} {advice}".strip(),
        source=case.details.get("source", AMD_GUIDE),
    )


def _conclude(examination: Examination, evaluated: Evaluation, on_cpu: bool) -> Examination:
    if on_cpu:
        evaluated.soften()
    examination.findings.extend(evaluated.findings)
    examination.not_examined.extend(evaluated.gaps())
    severities = [finding.severity for finding in evaluated.findings]
    examination.verdict = worst(
        [*severities, VERDICT_ERROR if examination.problem else VERDICT_PASS]
    )
    return examination


def _describe_host(host: Host) -> Iterator[str]:
    sample = host.sample
    ram = format_size(total) if (total := sample.meminfo.get("MemTotal")) else "unknown"
    limit = format_size(sample.ttm.limit) if sample.ttm and sample.ttm.limit else "unknown"
    yield f"kernel {host.kernel or 'unknown'}, RAM {ram}, TTM limit {limit}"
    if host.dkms:
        yield f"driver {host.driver}"
    for gpu in sample.gpus:
        parts = [f"{gpu.name} at {gpu.pci}", gpu.gfx_target]
        if mes := gpu.firmware.get("mes"):
            parts.append(f"MES {mes}")
        if memory := sample.memory.get(gpu.pci):
            kind = "carve-out" if gpu.integrated else "VRAM"
            parts += [f"{kind} {format_size(memory.vram_total)}"]
            parts += [f"GTT {format_size(memory.gtt_total)}"]
        yield ", ".join(filter(None, parts))
    yield from (copy.described for copy in host.rocm)
    if not sample.gpus:
        yield "amdgpu drives no GPU here, so the rules about one were not tried"


def _describe_llama(stack: Stack) -> str:
    line = f"{words.stack(stack.components)}; back ends {stack.version('llama.cpp.backend')}"
    driver = stack.version("vulkan.driver")
    return f"{line}; Vulkan driver {driver}" if driver else line


def _describe_torch(stack: Stack) -> str:
    versions = {"Python": stack.version("python"), "torch": stack.version("torch")}
    if stack.version("hip"):
        versions |= {"ROCm": stack.rocm, "AOTriton": stack.version("aotriton")}
    line = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    return line if versions["torch"] else f"{line}, {_NO_TORCH}"


def _describe_devices(stack: Stack) -> Iterator[str]:
    working = {case.device for case in stack.passed("probe/kernel")}
    for case in stack.passed("probe/device"):
        sizes = "".join(f", {format_size(each.value)}" for each in case.measurements)
        ran = "; a first kernel ran right" if case.device in working else ""
        yield f"{case.device}: {case.message}{sizes}{ran}"
