"""The speeds that others have published for gfx1151, and which results they can stand beside.

All are of the part with 40 compute units and LPDDR5X-8000. Boards differ in their power limits, so
a lower figure is worth a note and is never a verdict.
"""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from apufleet import stacks
from apufleet.policy.check_runs import kind_of
from apufleet.policy.comparison import is_timed
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import CaseResult

CHIP = "gfx1151"
COMPUTE_UNITS = 40
# As the driver shows LPDDR5X-8000.
MEMORY_MEGAHERTZ = 1000
# The part with fewer has a narrower memory bus too.
_FEWEST_JUDGED = 32
_STRIX_HALO = re.compile(r"gfx1151|STRIX_HALO|Radeon(\(TM\))? 80[4-6]\dS", re.IGNORECASE)
_AMD = re.compile(r"\b(AMD|Radeon|RADV)\b")
_MODEL = re.compile(r" model=(.*) bytes=")


class Source(NamedTuple):
    name: str
    date: str
    url: str


TRACELENS = Source("TraceLens", "2026-08-14", "https://github.com/AMD-AGI/TraceLens/pull/943")
BONSAI = Source("Bonsai-demo", "2026-07-15", "https://github.com/PrismML-Eng/Bonsai-demo/issues/91")
ROCM = Source("ROCm", "2026-05-09", "https://github.com/ROCm/legacy-rocm-build/issues/5807")
LHL = Source("strix-halo-testing", "2025-10", "https://github.com/lhl/strix-halo-testing")
TOOLBOXES = Source(
    "amd-strix-halo-toolboxes", "2026-05-18", "https://github.com/kyuz0/amd-strix-halo-toolboxes"
)
GUIDE = Source(
    "strix-halo-guide", "2026-05-07", "https://github.com/hogeheer499-commits/strix-halo-guide"
)


class Range(NamedTuple):
    work: str
    # Shell patterns for the whole id of a case.
    cases: tuple[str, ...]
    low: float
    high: float
    unit: str
    # A figure under this gets a note. 0 where the sources say too little.
    far_below: float
    # What limits it: "arithmetic" or "memory".
    limit: str
    sources: tuple[Source, ...]
    # For llama.cpp: the number of tokens, and a pattern for the file of the owner's model.
    tokens: int = 0
    model: str = ""


def _llama(
    name: str,
    model: str,
    prompt: tuple[float, float, float],
    generate: tuple[float, float, float],
    *sources: Source,
    synthetic: str = "",
) -> Iterator[Range]:
    """Each phase has its lowest and highest figures under RADV and ROCm, and what is far below."""
    phases = (("prompt", 512, prompt, "arithmetic"), ("generate", 128, generate, "memory"))
    for phase, tokens, (low, high, far_below), limit in phases:
        cases = tuple(f"llm-speed/{each}/{phase}" for each in (synthetic, "own-model") if each)
        work = f"{name}, {'pp' if phase == 'prompt' else 'tg'}{tokens}"
        yield Range(work, cases, low, high, "tokens/s", far_below, limit, sources, tokens, model)


RANGES = (
    Range(
        "GEMM in fp16 or bf16",
        ("matmul/fp16/4096", "matmul/bf16/4096"),
        *(32.3e12, 37e12, "FLOP/s", 20e12, "arithmetic", (ROCM, BONSAI, TRACELENS)),
    ),
    Range(
        "GEMM in fp32, the higher with TunableOp",
        ("matmul/fp32/4096",),
        *(3e12, 8.7e12, "FLOP/s", 0, "arithmetic", (ROCM, BONSAI, TRACELENS)),
    ),
    Range(
        "Reading memory",
        ("bandwidth/read/*",),
        *(202e9, 221e9, "B/s", 170e9, "memory", (LHL, TRACELENS)),
    ),
    Range(
        "Writing memory",
        ("bandwidth/write/*",),
        *(215e9, 234e9, "B/s", 170e9, "memory", (LHL, TRACELENS)),
    ),
    *_llama(
        "Llama-2-7B Q4_0",
        "*llama-2-7b*q4_0.gguf",
        *((1338, 1545, 900), (50.6, 55.7, 42), TOOLBOXES),
        synthetic="llama-7b",
    ),
    # For the other models, what is far below is in the same proportion to the lowest figure.
    *_llama(
        "gpt-oss-20b MXFP4",
        "*gpt-oss-20b-mxfp4*",
        *((1692, 1786, 1140), (73.1, 79.8, 61), TOOLBOXES),
    ),
    *_llama(
        "gpt-oss-120b MXFP4",
        "*gpt-oss-120b-mxfp4*",
        *((626, 727, 420), (51.8, 56.6, 43), GUIDE, TOOLBOXES),
    ),
    *_llama(
        "Qwen3.6-35B-A3B UD-Q4_K_XL",
        "*qwen3.6-35b-a3b-ud-q4_k_xl*",
        *((1114, 1120, 750), (51.5, 60.4, 43), TOOLBOXES),
    ),
    # Published for RADV alone. ROCm generates up to 15 % slower, and the limit allows for that.
    *_llama(
        "Qwen3-Coder-30B-A3B UD-Q4_K_XL",
        "*qwen3-coder-30b-a3b*ud-q4_k_xl*",
        *((1321, 1321, 890), (96.8, 96.8, 68), GUIDE),
    ),
)


class Part(NamedTuple):
    """A host's gfx1151. A figure that was not read is that of the published part."""

    compute_units: int
    memory_megahertz: int


class Placed(NamedTuple):
    """A result beside its published range."""

    case: CaseResult
    published: Range
    part: Part

    @property
    def is_far_below(self) -> bool:
        """Whether it is so even after allowing for fewer compute units or slower memory."""
        share = {
            "arithmetic": self.part.compute_units / COMPUTE_UNITS,
            "memory": self.part.memory_megahertz / MEMORY_MEGAHERTZ,
        }[self.published.limit]
        line = self.published.far_below * min(share, 1)
        return self.part.compute_units >= _FEWEST_JUDGED and self.case.measurements[0].value < line


def place(job: Job) -> list[Placed]:
    """List a job's timings that did published work on a gfx1151."""
    timed = [case for case in job.cases if is_timed(case) and kind_of(case.device) == "gpu"]
    parts = {device: _part(job, device) for device in {case.device for case in timed}}
    return [
        Placed(case, published, part)
        for case in timed
        for published in RANGES
        if (part := parts[case.device]) and _is_that_work(case, published)
    ]


def _is_that_work(case: CaseResult, published: Range) -> bool:
    if case.measurements[0].unit != published.unit:
        return False
    if not any(fnmatchcase(case.id, pattern) for pattern in published.cases):
        return False
    if not published.tokens:
        return True
    # A server's timings have the same ids, but other settings.
    if not case.definition.startswith("llama-bench "):
        return False
    model = _MODEL.search(case.definition)
    is_model = fnmatchcase(model[1].lower(), published.model) if model else "/own-" not in case.id
    return is_model and f"tokens={published.tokens}" in case.definition.split()


def _part(job: Job, device: str) -> Part | None:
    """Return None unless the device is known to be a gfx1151."""
    stack = stacks.of_job(job).components
    targets = {
        k.removesuffix("gfx_target"): v for k, v in stack.items() if k.endswith("gfx_target")
    }
    prefix = min((each for each, target in targets.items() if target == CHIP), default=None)
    if prefix is None or not _is_the_chip(job, device, stack, alone=len(targets) == 1):
        return None

    def number(name: str, usual: int) -> int:
        text = stack.get(prefix + name, "")
        return int(text) if re.fullmatch("[0-9]{1,6}", text) else usual

    return Part(number("compute_units", COMPUTE_UNITS), number("memory.clock", MEMORY_MEGAHERTZ))


def _is_the_chip(job: Job, device: str, stack: Mapping[str, str], alone: bool) -> bool:
    """Tell it from the host's other GPUs. `alone` is whether amdgpu drives no other."""
    cases = [case for case in job.cases if case.device == device]
    # A worker gives a share of the peak only on this chip.
    if any(each.name == "peak_share" for case in cases for each in case.measurements):
        return True
    if name := next((c.message for c in cases if c.id == "probe/device" and c.message), ""):
        return bool(_STRIX_HALO.search(name) or (alone and _AMD.search(name)))
    of_amd = "cuda" not in stack and stack.get("vulkan.driver", "radv") in ("radv", "amdvlk")
    gpus = {case.device for case in job.cases if case.device.startswith("gpu:")}
    return alone and (of_amd or "hip" in stack) and gpus <= {"gpu:0"}
