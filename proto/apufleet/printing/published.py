"""A job's speeds beside the published ones, with the likely causes of any that are far below."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from apufleet import case_ids, stacks
from apufleet.policy import check_runs, published_speeds, slow_settings
from apufleet.policy.comparison import is_timed
from apufleet.policy.published_speeds import COMPUTE_UNITS, MEMORY_MEGAHERTZ, Part, Placed, Range
from apufleet.printing import changes, host_names, words
from apufleet.printing.sections import Section
from apufleet.printing.terminal import Cell, Styled
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import CONDITIONS_DISTURBED, CONDITIONS_UNWATCHED

# The doctor's rules about what slows all work, and those about what slows torch's products.
_SLOWING = ("power-profile", "performance-level", "busy-while-idle")
_SLOWING_PRODUCTS = ("old-rocm", "gfx-override")
_LIBRARIES = {"hipblaslt": ("hipBLASLt", 1), "rocblas": ("rocBLAS", 0)}
_HOSTS_WIDTH = 20
_HEAT = ("prochot", "thm_")
_IOMMU = "others gain 5 to 12 % by booting with amd_iommu=off, which ends DMA isolation"


def sections(job: Job) -> list[Section]:
    """Return no section unless the job timed published work on a gfx1151."""
    return _sections([job], "")


def of_jobs(jobs: Sequence[Job]) -> list[Section]:
    """Return a section for each runtime. The hosts share it, since they may share a cause too."""
    found = []
    for runtime in dict.fromkeys(job.spec.runtime for job in jobs):
        own = [job for job in jobs if job.spec.runtime == runtime]
        found += _sections(own, f", runtime {runtime}")
    return found


def _sections(jobs: Sequence[Job], place: str) -> list[Section]:
    timings = [(job, each) for job in jobs for each in published_speeds.place(job)]
    if not timings:
        return []
    placed = [each for _, each in timings]
    several = len({words.place(each.case) for each in placed}) > 1
    alike = defaultdict(list)
    for job, each in timings:
        alike[each.case.id + words.place(each.case) * several, each.published].append((job, each))
    named = len({job.host for job in jobs}) > 1
    rows: list[list[Cell]] = []
    for (name, published), members in alike.items():
        values = [each.case.measurements[0].value for _, each in members]
        hosts = sorted({job.host for job, each in members if each.is_far_below})
        remark = "far below" + f" on {host_names.some(hosts, _HOSTS_WIDTH)}" * named
        here = _span(min(values), max(values), published.unit)
        rows.append([name, here, span(published), Styled(remark * bool(hosts), "yellow")])
    notes = [("note", text) for part in {e.part: 0 for e in placed} if (text := _lesser(part))]
    if low := [(job, each) for job, each in timings if each.is_far_below]:
        notes.append(("note", "far below is no failure: boards differ in their power limits"))
        notes += _causes(low)
    sources = sorted({source for each in placed for source in each.published.sources})
    notes.append(("sources", ", ".join(f"{each.name} ({each.date})" for each in sources)))
    title = f"Published for {published_speeds.CHIP}"
    return [Section(title, place, ["case", "here", "published", ""], rows, [1, 2], notes)]


def span(published: Range) -> str:
    """Such as "32.3-37 TFLOP/s"."""
    return _span(published.low, published.high, published.unit)


def _span(least: float, most: float, unit: str) -> str:
    low, high = (changes.quantity(each, unit) for each in (least, most))
    return high if low == high else f"{low.removesuffix(' ' + high.partition(' ')[2])}-{high}"


def _lesser(part: Part) -> str:
    """Say how a part differs from the one that the figures are of."""
    differences = []
    if part.compute_units < COMPUTE_UNITS:
        differences.append(f"{part.compute_units} compute units, not {COMPUTE_UNITS}")
    if part.memory_megahertz < MEMORY_MEGAHERTZ:
        differences.append(f"a memory clock of {part.memory_megahertz} MHz, not {MEMORY_MEGAHERTZ}")
    return f"expect less, since this chip has {' and '.join(differences)}" * bool(differences)


def _causes(low: Sequence[tuple[Job, Placed]]) -> list[tuple[str, str]]:
    likely = dict.fromkeys(cause for job, each in low for cause in _likely(job, each))
    notes = [("likely cause", cause) for cause in likely]
    if not likely:
        advice = "none is seen; check the BIOS's power mode and the cooling"
        if not any(case.id.startswith(case_ids.DOCTOR) for job, _ in low for case in job.cases):
            advice += ", and run `apufleet-agent doctor`"
        notes.append(("likely cause", advice))
    if any(stacks.of_job(job).components.get("param.amd_iommu") != "off" for job, _ in low):
        notes.append(("in part", _IOMMU))
    return notes


def _likely(job: Job, low: Placed) -> Iterator[str]:
    """Yield what the job shows: the doctor's cases if it has them, and else its stack's word."""
    case, stack = low.case, stacks.of_job(job).components
    env = {name.removeprefix("env."): value for name, value in stack.items()}
    for pair in check_runs.variant_of(job.spec, case.variant).split(","):
        env[pair.partition("=")[0]] = pair.partition("=")[2]
    is_product, is_prompt = case.check == "matmul", case.id.endswith("/prompt")
    # By rule: what was seen, and its fix.
    found = {
        "power-profile": (
            slow_settings.of_profile(stack.get("power_profile")),
            slow_settings.PROFILE_FIX,
        ),
        "performance-level": (
            slow_settings.of_level(stack.get("performance_level")),
            slow_settings.LEVEL_FIX,
        ),
    }
    driver = env.get("AMD_VULKAN_ICD", "").lower() or stack.get("vulkan.driver")
    if is_prompt and driver == "amdvlk":
        version = stack.get("amdvlk", "as its driver")
        found["amdvlk-in-use"] = slow_settings.of_amdvlk(version), slow_settings.AMDVLK_FIX
    rules = _SLOWING + _SLOWING_PRODUCTS * is_product + ("amdvlk-in-use",) * is_prompt
    for each in job.cases:
        rule = each.id.removeprefix(case_ids.DOCTOR)
        if rule in rules and each.verdict in words.TROUBLE and each.variant == case.variant:
            found[rule] = each.message, each.details.get("fix", "")
    yield from (f"{seen}. {fix}".strip() for seen, fix in found.values() if seen)
    if is_product:
        yield from _of_library(job, low, env.get("ROCBLAS_USE_HIPBLASLT", ""))
    if any(each.reason.startswith(_HEAT) for each in case.telemetry.throttling):
        yield "the chip was slowing itself for heat"
    if case.conditions == CONDITIONS_DISTURBED:
        yield "other work was using the host; run it again when the host is idle"
    elif case.conditions == CONDITIONS_UNWATCHED:
        yield "other work may have been using the GPU unseen"


def _of_library(job: Job, low: Placed, use_hipblaslt: str) -> Iterator[str]:
    """Yield what points to the BLAS library: a faster one in the same job, or hipBLASLt's ban."""
    case = low.case
    stem, _, size = case.id.rpartition("/")
    for other in filter(is_timed, job.cases):
        library = other.id.removeprefix(f"{stem}/").removesuffix(f"/{size}")
        alike = (other.device, other.variant) == (case.device, case.variant)
        if alike and library in _LIBRARIES and not low._replace(case=other).is_far_below:
            name, switch = _LIBRARIES[library]
            yield (
                f"torch's choice of BLAS library: {name} is not slow here. "
                f"Set TORCH_BLAS_PREFER_HIPBLASLT={switch}."
            )
            return
    if use_hipblaslt == "0":
        yield "ROCBLAS_USE_HIPBLASLT=0 keeps products from hipBLASLt. Try it with 1."
    elif case.details.get("blas") == "rocblas" and not use_hipblaslt:
        yield "torch used rocBLAS, which is slow in some builds. Try ROCBLAS_USE_HIPBLASLT=1."
