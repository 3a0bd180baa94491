"""A build of llama.cpp, as what a worker tests."""

import contextlib
import functools
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

from apufleet_checks import access, kernel_cache, marked, variables
from apufleet_checks.cases import Failure, Plan, Skip, Trial, Untestable
from apufleet_checks.llm import build_files, endings, fingerprint, gpu_names
from apufleet_checks.llm.programs import Program
from apufleet_checks.llm.progress import Progress
from apufleet_checks.targets import Inventory, Target

# A line of --list-devices, such as "  Vulkan0: Radeon 8060S (RADV GFX1151) (83008 MiB, 82000 MiB
# free)". BLAS, RPC and the CPU are no GPUs.
_DEVICE = re.compile(r"(?m)^ +((?!BLAS|RPC|CPU)[A-Za-z]+\d+): (.*) \((\d+) MiB, \d+ MiB free\)")
_SOFTWARE = re.compile(r"llvmpipe|lavapipe|swiftshader", re.IGNORECASE)
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Device:
    name: str
    # As llama.cpp's --device takes it.
    flag: str
    description: str = "CPU"
    memory: int = 0
    pci_slot: str = ""

    def select(self) -> None:
        """Do nothing, since each program is told its device."""

    def synchronize(self) -> None:
        """Do nothing, since no program outlives its case."""

    def still_works(self) -> bool:
        return True


CPU = Device("cpu", "none")


class Running(NamedTuple):
    program: Program
    progress: Progress


class LlamaCpp(Target):
    """Its settings are those of apufleet_agent.runtimes.launchers.Programs."""

    repro_module = "apufleet_checks.llm.repro"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self.folder: str = settings["folder"]
        self.env: dict[str, str] = dict(settings["env"])
        self.cache: Path | None = None
        self._shaders = ""
        # The flags of all the GPUs that the build has listed, chosen or not.
        self.listed: list[str] = []

    @functools.cached_property
    def scratch(self) -> Path:
        """A folder that the programs see too. The agent removes it when the worker has gone."""
        if self.settings["any_user"]:
            os.umask(0)
        path = Path(self.settings["scratch"])
        try:
            path.mkdir(0o777 if self.settings["any_user"] else 0o700)
        except OSError as error:
            raise Untestable(f"cannot make {path}: {error.strerror}") from None
        return path

    def variables(self) -> dict[str, str]:
        """Behind a launcher, only those that are set here are known. The inventory has the rest."""
        inherited = {} if self.settings["launcher"] else os.environ
        merged = {**inherited, **self.env}
        return variables.to_echo({name: value for name, value in merged.items() if value})

    def use_cache(self, root: Path, limit: int) -> Path | None:
        for folder in root.glob("apufleet-worker-*"):
            # Left by an agent that was killed.
            if not marked.family(folder.name):
                shutil.rmtree(folder, ignore_errors=True)
        kernel_cache.prune(root, limit)
        self.cache = root
        # Mesa keeps its versions apart by itself.
        self._shaders = self.env.setdefault("MESA_SHADER_CACHE_DIR", str(root / "mesa"))
        directory = kernel_cache.folder(root, self.settings["build"])
        with contextlib.suppress(OSError):
            directory.mkdir(exist_ok=True)
        return directory

    def inventory(self) -> Inventory:
        try:
            listing = self._list_files()
        except (Failure, Skip, Untestable) as error:
            return Inventory({}, problem=str(error))
        # Behind a launcher, the same paths may be other files.
        watch = None if self.settings["launcher"] else fingerprint.watched_paths(listing)
        return Inventory(fingerprint.components(listing), watch)

    def survey(self, root: str, render_nodes: list[str]) -> dict[str, Any]:
        kfd = os.path.join(root, "dev/kfd")
        render = {name: os.path.join(root, "dev/dri", name) for name in render_nodes}
        try:
            listing = self._list_files([kfd, *render.values()])
        except (Failure, Skip, Untestable) as error:
            return {"problem": str(error)}
        return {
            "components": fingerprint.components(listing),
            "variables": fingerprint.variables(listing),
            "access": fingerprint.access(listing, kfd, render)
            if self.settings["launcher"]
            else access.gpu_access(root, render_nodes),
        }

    def _list_files(self, nodes: Sequence[str] = ()) -> build_files.Listing:
        def run(command: Sequence[str]) -> str:
            return self.output(command, lambda: None).out

        return build_files.read(run, self.folder, self.cache, nodes)

    def open_devices(self, name: str, plan: Plan, beat: Callable[[], None]) -> Sequence[Device]:
        if name == "cpu":
            return [CPU]
        listed = self.output([self.path("llama-server"), "--list-devices"], beat)
        found = _DEVICE.findall(listed.out + listed.log)
        real = [each for each in found if not _SOFTWARE.search(each[1])]
        gpus = [
            Device(f"gpu:{index}", flag, text, int(mebibytes) << 20, gpu_names.pci_slot(plan, text))
            for index, (flag, text, mebibytes) in enumerate(
                found if _wants_software(plan) else real
            )
        ]
        self.listed = [gpu.flag for gpu in gpus]
        if not gpus:
            sees = f"only {found[0][1]}, which is the CPU" if found else "no GPU"
            raise Untestable(
                f"llama.cpp sees {sees}: check that it was built for Vulkan or ROCm, that their "
                "driver is installed beside it, and its access to /dev/dri and /dev/kfd. "
                "To test the CPU instead, ask for --device cpu"
            )
        if not (chosen := [gpu for gpu in gpus if name in ("gpu", gpu.name)]):
            names = ", ".join(f"{gpu.name} ({gpu.flag})" for gpu in gpus)
            raise Untestable(f"there is no {name}: llama.cpp sees {names}")
        return chosen

    def path(self, program: str) -> str:
        return os.path.join(self.folder, program)

    @contextlib.contextmanager
    def running(
        self, command: Sequence[object], beat: Callable[[], None], counts_cpu: bool = False
    ) -> Iterator[Running]:
        """Start a program, and see it gone afterwards. `counts_cpu` is as for Progress."""
        words = [str(word) for word in command]
        program = Program(self.settings["launcher"], self.scratch, words, self.env)
        try:
            yield Running(program, Progress(program, beat, self._shaders, counts_cpu))
        finally:
            program.kill()
            # With no beat, so that one that is stuck in the kernel counts as a hang.
            while not program.has_ended(1):
                pass
            program.remove()
        beat()

    def output(
        self, command: Sequence[object], beat: Callable[[], None], counts_cpu: bool = False
    ) -> "Output":
        """Run a program to its end, and raise unless it succeeds."""
        with self.running(command, beat, counts_cpu) as (program, progress):
            while not program.has_ended(_POLL_SECONDS):
                progress.look()
            if status := program.status():
                raise endings.explain(program.name, status, program.log)
            return Output(program.out, program.log)


class Output(NamedTuple):
    out: str
    log: str


def of(trial: Trial) -> LlamaCpp:
    return cast(LlamaCpp, trial.plan.target)


def device_of(trial: Trial) -> Device:
    return cast(Device, trial.device)


def _wants_software(plan: Plan) -> bool:
    """Whether a Vulkan on the CPU was asked for. Otherwise it stands in for a broken driver."""
    drivers = plan.variables.get("VK_DRIVER_FILES") or plan.variables.get("VK_ICD_FILENAMES", "")
    chosen = "GGML_VK_VISIBLE_DEVICES" in plan.variables and not plan.host.get("has_gpu")
    return chosen or all("lvp" in each for each in drivers.strip(":").split(":"))
