"""A JobSpec checked against what a host can run, and unfolded into steps.

The collector does this at submission and the agent again on its own catalogue, so a local run and
a submitted job accept exactly the same things.
"""

import math
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from apufleet.case_ids import STRESS, pattern_for
from apufleet.errors import InvalidInput, quoted, unknown
from apufleet.parameters import Value, check_params, keys_of, values_for
from apufleet.quantities import format_duration
from apufleet.v1.check_pb2 import Catalogue, Check
from apufleet.v1.host_pb2 import Runtime
from apufleet.v1.job_pb2 import FollowUp, JobSpec

DEFAULT_TIMEOUT = 600
MIN_TIMEOUT = 1
MAX_TIMEOUT = 7 * 86400
# For starting a worker and importing torch, which can take minutes from a cold disk.
START_ALLOWANCE = 300
# A follow-up has the time of this many steps, about one for each switch.
_FOLLOW_UP_STEPS = 16
# The share of a timeout that a duration may take. The rest is for compiling and for references.
_USABLE = 0.75
MAX_VARIANTS = 16
MAX_DEVICES = 16
MAX_PATTERNS = 256
MAX_PATTERN_LENGTH = 256
MAX_VARIABLE_LENGTH = 256
# What a runtime provides, and a check needs, unless it says otherwise.
TORCH = "torch"
# In place of a runtime's name. No runtime can be named "*", but one may be named "all".
EVERY_RUNTIME = ("all", "*")


@dataclass(frozen=True)
class Step:
    """One check on one device under one variant. The timeout bounds each step."""

    check: str
    brief: bool
    device: str
    variant: str
    env: Mapping[str, str]
    params: Mapping[str, Value]


def resolve(spec: JobSpec, catalogue: Catalogue, runtimes: Sequence[Runtime]) -> JobSpec:
    """A copy with runtime, devices, seed and timeout filled in, or else InvalidInput."""
    check_params(spec.params, [check for check, _ in _select(spec.checks, catalogue)])
    _check_variants(spec, catalogue)
    check_patterns(spec.cases)
    runtime = _runtime_for(spec, catalogue, runtimes)
    resolved = JobSpec()
    resolved.CopyFrom(spec)
    resolved.runtime, resolved.provides = runtime.name, runtime.provides
    resolved.devices[:] = parse_devices(",".join(spec.devices) or runtime.device)
    if spec.HasField("follow_up"):
        _check_follow_up(resolved, catalogue)
    if not spec.HasField("seed"):
        resolved.seed = secrets.randbits(31)
    needed = _least_timeout(resolved, catalogue)
    usual = DEFAULT_TIMEOUT + needed * (needed > DEFAULT_TIMEOUT)
    if not spec.HasField("timeout"):
        resolved.timeout.FromSeconds(usual)
        resolved.open_ended = True
    # Someone may have taken a finished job's spec and given it a timeout.
    resolved.open_ended &= timeout_seconds(resolved) == usual
    if MIN_TIMEOUT <= timeout_seconds(resolved) < needed:
        raise InvalidInput(
            f"a timeout of {format_duration(timeout_seconds(resolved))} would cut the duration "
            f"short; give none, or {needed}s or more, or a shorter --param duration"
        )
    if not MIN_TIMEOUT <= timeout_seconds(resolved) <= MAX_TIMEOUT:
        raise InvalidInput(
            f"the timeout must be from {format_duration(MIN_TIMEOUT)} "
            f"to {format_duration(MAX_TIMEOUT)}"
        )
    return resolved


def resolve_each(spec: JobSpec, catalogue: Catalogue, runtimes: Sequence[Runtime]) -> list[JobSpec]:
    """The resolved specs of a host's jobs: one, or with "all" one for each runtime that has work.

    Each has what its runtime can run of the spec. It is InvalidInput if none can run anything.
    """
    if not means_all(spec.runtime, runtimes):
        return [resolve(spec, catalogue, runtimes)]
    check_params(spec.params, [check for check, _ in _select(spec.checks, catalogue)])
    runtimes = [each for each in runtimes if spec.with_trial or not each.trial] or runtimes
    shares = [share for runtime in runtimes if (share := _share(spec, catalogue, runtime))]
    if not shares:
        causes = (_refusal(spec, catalogue, runtime) for runtime in runtimes)
        raise InvalidInput(next(filter(None, causes), "no runtime of the host has those cases"))
    return [resolve(share, catalogue, runtimes) for share in shares]


def means_all(name: str, runtimes: Sequence[Runtime]) -> bool:
    """Whether a spec's runtime stands for all of these. One that has that very name comes first."""
    return name in EVERY_RUNTIME and all(runtime.name != name for runtime in runtimes)


def steps(spec: JobSpec, catalogue: Catalogue) -> list[Step]:
    """The work of a resolved spec, in the order in which it runs."""
    variants = [dict(variant.env) for variant in spec.variants] or [{}]
    return [
        Step(
            check=check.name,
            brief=brief,
            device=device,
            variant=variant_name(variant) if spec.variants else "",
            env={**spec.env, **variant},
            params=values_for(check, spec.params, device),
        )
        for variant in variants
        for check, brief in _select(spec.checks, catalogue)
        if can_run(check, spec.provides)
        for device in spec.devices
    ]


def narrowed(spec: JobSpec, case_ids: Iterable[str]) -> JobSpec:
    """A copy that runs these cases, and as few others as its patterns allow."""
    chosen, found = set(case_ids), JobSpec()
    found.CopyFrom(spec)
    checks = sorted({each.partition("/")[0] for each in chosen})
    if len(chosen) <= MAX_PATTERNS:
        found.cases[:] = sorted(map(pattern_for, chosen))
    elif not spec.cases:
        found.cases[:] = checks
    # A parameter of a check that is left out would be refused.
    if not spec.params:
        found.checks[:] = checks
    return found


def can_run(check: Check, provides: str) -> bool:
    return (provides or TORCH) in (check.needs or [TORCH])


def needs_of(check: Check) -> str:
    """Such as "torch or llama.cpp"."""
    return " or ".join(check.needs or [TORCH])


def lacking(catalogue: Catalogue, provides: str) -> frozenset[str]:
    """Name the checks that a runtime cannot run, given what it provides."""
    return frozenset(check.name for check in catalogue.checks if not can_run(check, provides))


def timeout_seconds(spec: JobSpec) -> float:
    return spec.timeout.ToNanoseconds() / 1e9


def time_limit(spec: JobSpec, catalogue: Catalogue) -> float:
    """Seconds within which an attempt ends, even if each step needs a new worker and times out."""
    # The second allowance is for telling, at a step's deadline, whether it is slow or hung.
    count = _FOLLOW_UP_STEPS if spec.HasField("follow_up") else len(steps(spec, catalogue))
    return (count + 1) * (timeout_seconds(spec) + 2 * START_ALLOWANCE)


def variant_name(env: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in sorted(env.items())) or "default"


def parse_devices(text: str) -> list[str]:
    """Read a list such as "gpu:1,cpu"."""
    devices = list(dict.fromkeys(item.strip().lower() for item in text.split(",")))
    for device in devices:
        if not re.fullmatch(r"cpu|gpu(:(0|[1-9][0-9]?))?", device):
            raise InvalidInput(f"unknown device {quoted(device)}; choose from gpu, gpu:N, cpu")
    if len(devices) > MAX_DEVICES:
        raise InvalidInput(f"a job can name at most {MAX_DEVICES} devices")
    # Plain "gpu" already covers each GPU.
    return [device for device in devices if not ("gpu" in devices and ":" in device)]


def _select(names: Sequence[str], catalogue: Catalogue) -> list[tuple[Check, bool]]:
    """The named checks in the catalogue's order, each with whether a few cases will do."""
    if not names:
        raise InvalidInput("name at least one check or suite")
    checks = {check.name for check in catalogue.checks}
    suites = {suite.name: suite for suite in catalogue.suites}
    brief: dict[str, bool] = {}
    for name in names:
        if name in checks:
            brief[name] = False
        elif name in suites:
            for member in suites[name].checks:
                brief[member] = brief.get(member, True) and suites[name].brief
        else:
            raise InvalidInput(unknown("check or suite", name, checks | suites.keys()))
    return [(check, brief[check.name]) for check in catalogue.checks if check.name in brief]


def _share(spec: JobSpec, catalogue: Catalogue, runtime: Runtime) -> JobSpec | None:
    """The part of a spec that a runtime can run, if there is any."""
    lacked = lacking(catalogue, runtime.provides)
    selected = {check.name for check, _ in _select(spec.checks, catalogue)}
    if selected <= lacked or STRESS in selected & lacked:
        return None
    if spec.cases and all(pattern.partition("/")[0] in lacked for pattern in spec.cases):
        return None
    share = JobSpec()
    share.CopyFrom(spec)
    share.runtime = runtime.name
    share.checks[:] = [name for name in spec.checks if name not in lacked]
    kept = keys_of([check for check, _ in _select(share.checks, catalogue)])
    for key in spec.params.keys() - kept:
        del share.params[key]
    return share


def _runtime_for(spec: JobSpec, catalogue: Catalogue, runtimes: Sequence[Runtime]) -> Runtime:
    """The runtime that a spec names, or else the first that can run it."""
    chosen = find_runtime(spec.runtime, runtimes)
    for runtime in [chosen] if spec.runtime else sorted(runtimes, key=lambda each: each.trial):
        if not _refusal(spec, catalogue, runtime):
            return runtime
    raise InvalidInput(_refusal(spec, catalogue, chosen))


def _refusal(spec: JobSpec, catalogue: Catalogue, runtime: Runtime) -> str:
    """Say why a runtime cannot run a spec: it lacks a check that is named, or has none at all."""
    selected = [check for check, _ in _select(spec.checks, catalogue)]
    lacked = [check for check in selected if not can_run(check, runtime.provides)]
    for check in lacked:
        if check.name in (*spec.checks, STRESS) or len(lacked) == len(selected):
            needs, has = needs_of(check), runtime.provides or TORCH
            return f"{check.name} needs {needs}, and runtime {runtime.name} provides {has}"
    return ""


def find_runtime(name: str, runtimes: Sequence[Runtime]) -> Runtime:
    for runtime in runtimes:
        if name in ("", runtime.name):
            return runtime
    raise InvalidInput(unknown("runtime", name, [runtime.name for runtime in runtimes]))


def _check_variants(spec: JobSpec, catalogue: Catalogue) -> None:
    if len(spec.variants) > MAX_VARIANTS:
        raise InvalidInput(f"a job can have at most {MAX_VARIANTS} variants")
    allowed = {variable.name: variable for variable in catalogue.variables}
    for env in (spec.env, *(variant.env for variant in spec.variants)):
        for name, value in env.items():
            if name not in allowed:
                raise InvalidInput(
                    f"a job may set only the variables that `apufleet checks` lists: "
                    f"{unknown('variable', name, allowed)}"
                )
            fits = len(value) <= MAX_VARIABLE_LENGTH and re.fullmatch(allowed[name].pattern, value)
            if value and not fits:
                raise InvalidInput(
                    f"{name} cannot be {quoted(value)}; "
                    f"it takes a value such as {allowed[name].example}"
                )
    names = [variant_name(variant.env) for variant in spec.variants]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InvalidInput(f"variant {repeated[0]} is given twice")


def _least_timeout(spec: JobSpec, catalogue: Catalogue) -> int:
    """Return the seconds in which the longest `duration` of the chosen cases fits."""
    names = {check.name for check in catalogue.checks}
    chosen = {pattern.partition("/")[0] for pattern in spec.cases}
    # A pattern that does not begin with a check's name may match in any check.
    chosen = chosen if chosen and chosen <= names else names
    needs = [
        math.ceil(duration / _USABLE) + _beside_the_load(step)
        for step in steps(spec, catalogue)
        if step.check in chosen and not step.brief
        if isinstance(duration := step.params.get("duration"), float | int)
    ]
    return max(needs, default=0)


def _beside_the_load(step: Step) -> int:
    """A burn-in also runs the benchmarks, and twice fills what on a GPU may be 100 GiB."""
    return DEFAULT_TIMEOUT * (1 if step.device == "cpu" else 4) * (step.check == STRESS)


def is_followable(spec: JobSpec) -> bool:
    return spec.provides in ("", TORCH, "llama.cpp")


def check_followable(spec: JobSpec) -> None:
    if not is_followable(spec):
        raise InvalidInput("a server that is already running can be given no switch and no script")


def _check_follow_up(spec: JobSpec, catalogue: Catalogue) -> None:
    asked = spec.follow_up
    check_followable(spec)
    if not catalogue.follows_up:
        raise InvalidInput("the host's agent is too old to follow up a failure; upgrade it")
    if asked.kind not in (FollowUp.KIND_REPRO, FollowUp.KIND_WORKAROUNDS):
        raise InvalidInput("a follow-up needs a kind")
    check_patterns([asked.case_id])
    check, _, name = asked.case_id.partition("/")
    if not name or [step.check for step in steps(spec, catalogue)].count(check) != 1:
        raise InvalidInput("a follow-up needs one device, no variants, and a case of its checks")


def check_patterns(patterns: Sequence[str]) -> None:
    if len(patterns) > MAX_PATTERNS:
        raise InvalidInput(f"a job can have at most {MAX_PATTERNS} case patterns")
    for pattern in patterns:
        if not 0 < len(pattern) <= MAX_PATTERN_LENGTH or not pattern.isprintable():
            raise InvalidInput(
                f"case pattern {quoted(pattern)} must have "
                f"1 to {MAX_PATTERN_LENGTH} printable characters"
            )
