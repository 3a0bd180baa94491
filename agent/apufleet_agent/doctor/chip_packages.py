"""Which chips the names of AMD's packages and code objects stand for."""

import re
from collections.abc import Collection, Iterator

from apufleet_agent.doctor.facts import Facts, Unknown
from apufleet_agent.doctor.rules import WeakEvidence

# The chips that each generic code object runs on.
_GENERIC = {
    "gfx9-generic": "gfx90[02469c]",
    "gfx9-4-generic": "gfx9[45].",
    "gfx10-1-generic": "gfx101.",
    "gfx10-3-generic": "gfx103.",
    "gfx11-generic": "gfx11[05].",
    "gfx12-generic": "gfx120.",
}
# Those that a family ending in -dgpu leaves out.
_INTEGRATED = re.compile(r"gfx(90c|103[356]|1103|115.)")
_LIBRARIES, _SDK = "rocm-sdk-libraries-", "rocm-sdk-device-"
_TORCH, _VISION = "amd-torch-device-", "amd-torchvision-device-"


def covers(name: str, target: str) -> bool:
    """Whether a name such as gfx90a:xnack-, gfx110X-dgpu, gfx11 or gfx12-0 includes a chip."""
    name = name.lower().partition(":")[0]
    if name in _GENERIC:
        return bool(re.fullmatch(_GENERIC[name], target))
    if family := re.fullmatch(r"(gfx[0-9]{1,2})(?:-([0-9]))?", name):
        return bool(re.fullmatch(f"{family[1]}{family[2] or '.'}.", target))
    chips, _, kind = name.partition("-")
    if kind == "dgpu" and _INTEGRATED.fullmatch(target):
        return False
    return chips == target or (chips.endswith("x") and chips[:-1] == target[:-1])


def compiled_for(facts: Facts) -> bool:
    if not (built := facts.stack.version("architectures").split()):
        raise Unknown("torch does not say which GPUs it was built for")
    return any(covers(name, facts.known_target) for name in built)


def lacking(packages: Collection[str], target: str, offered: Collection[str] = ()) -> Iterator[str]:
    """Yield evidence for each kind of per-chip package that leaves the target out.

    `offered` are the device packages that torch's own metadata names.
    """

    def of(kind: str, among: Collection[str] = packages) -> dict[str, bool]:
        names = sorted(name for name in among if name.startswith(f"{kind}gfx"))
        return {name: covers(name.removeprefix(kind), target) for name in names}

    def evidence(kind: str, wanted: str = "") -> str:
        has = f"has {', '.join(of(kind))}, and not" if of(kind) else "lacks"
        return f"this install {has} {wanted or kind + target}"

    # Before multi-arch wheels, the libraries themselves came in a package for each family.
    if "rocm-sdk-libraries" not in packages and of(_LIBRARIES):
        if not any(of(_LIBRARIES).values()):
            yield evidence(_LIBRARIES, f"the libraries for {target}")
    elif not any(of(_SDK).values()) and (
        of(_SDK) or "rocm-sdk-libraries" in packages or (of(_TORCH) and "rocm-sdk-core" in packages)
    ):
        yield evidence(_SDK)
    # A family's package has only the attention kernels, so it does not stand in for the chip's.
    if (of(_TORCH) or of(_TORCH, offered)) and _TORCH + target not in packages:
        yield evidence(_TORCH)
    elif absent := [n for n, fits in of(_TORCH, offered).items() if fits and n not in packages]:
        yield WeakEvidence(f"{evidence(_TORCH, absent[0])}, which has the attention kernels")
    if of(_VISION) and not any(of(_VISION).values()):
        yield WeakEvidence(evidence(_VISION))
