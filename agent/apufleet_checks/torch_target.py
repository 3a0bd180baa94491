"""Torch, as what a worker tests. Importing this does not import it."""

import gc
import importlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from apufleet_checks import inventory, kernel_cache, variables
from apufleet_checks.cases import Plan, Untestable
from apufleet_checks.targets import Inventory, Opened, Target

_OLDEST_TORCH = (2, 4)


class Torch(Target):
    loading_stage = "import-torch"
    repro_module = "apufleet_checks.repro.of_case"

    def variables(self) -> dict[str, str]:
        return variables.to_echo(os.environ)

    def use_cache(self, root: Path, limit: int) -> Path:
        return kernel_cache.use(root, limit)

    def inventory(self) -> Inventory:
        return Inventory(inventory.components(), inventory.watched_paths())

    def survey(self, root: str, render_nodes: list[str]) -> dict[str, Any]:
        from apufleet_checks import access

        components = inventory.components() | inventory.device_packages()
        return {"components": components, "access": access.gpu_access(root, render_nodes)}

    def load(self, beat: Callable[[], None]) -> None:
        _import_torch(beat)
        importlib.import_module("apufleet_checks.devices")

    def during(self, plan: Plan) -> AbstractContextManager[None]:
        from apufleet_checks import devices

        if plan.switch:
            # The very line that its user is told to add.
            exec(plan.switch.python, {"torch": sys.modules["torch"]})
        return devices.cpu_threads(plan.params.get("threads"))

    def open_devices(self, name: str, plan: Plan, beat: Callable[[], None]) -> Sequence[Opened]:
        from apufleet_checks import devices

        return devices.open_devices(name)

    def seed(self, seed: int, device: Any) -> None:
        from apufleet_checks import devices

        devices.seed_all(seed, device)


def _import_torch(beat: Callable[[], None]) -> None:
    class Beating:
        """Each module looked up is progress, which tells a slow disk from a hang."""

        def find_spec(self, *_: object) -> None:
            beat()

    sys.meta_path.insert(0, finder := Beating())
    # The import makes a great many objects that all live on. Collecting costs a quarter of it.
    gc.disable()
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise Untestable(
            f"{sys.executable} has no torch; name an interpreter that has it with --python"
        ) from None
    finally:
        sys.meta_path.remove(finder)
        gc.freeze()
        gc.enable()
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST_TORCH:
        raise Untestable(f"the checks need torch 2.4 or later, and this is {torch.__version__}")
