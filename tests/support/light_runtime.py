"""A runtime whose worker starts in a tenth of a second, for tests of what surrounds the checks.

The worker is the real one. Its `torch` has only the names that the framework itself uses, so it can
run a site's check that computes nothing, or LightPython's stand-ins for our own.
"""

import json
import sys
from pathlib import Path

import pytest

from tests.support.planted import PlantedPython

_TORCH = """
from types import SimpleNamespace
from torch.version import __version__

float32 = float16 = bfloat16 = Tensor = None
default_generator = SimpleNamespace(manual_seed=lambda seed: None)
backends = SimpleNamespace(cpu=SimpleNamespace(get_cpu_capability=lambda: "none"))

def device(kind):
    return SimpleNamespace(type=kind)
"""

_CHECKS = """
import sys, time

class OutOfMemoryError(RuntimeError):
    pass

cuda = SimpleNamespace(is_available=lambda: False, OutOfMemoryError=OutOfMemoryError)
_C = SimpleNamespace()
__config__ = SimpleNamespace(show=lambda: "")
get_num_threads = get_num_interop_threads = lambda: 1
mm = randn = set_num_threads = lambda *_: None

from apufleet_checks import catalogue, devices, probe
from apufleet_checks.cases import Case

devices.Device.still_works = lambda _: True
probe._kernel = probe._dtypes = lambda _: None

def _product(size):
    def run(trial):
        started, times = time.monotonic(), []
        for _ in range(trial.plan.params["steps"]):
            began = time.perf_counter()
            mm(range(size))
            times.append(time.perf_counter() - began)
            trial.beat()
        trial.timed = started, time.monotonic()
        trial.measure("throughput", 2 * size**3 / min(times), "FLOP/s", "higher")
        trial.measure("best_time", min(times), "s", "lower", times)
        trial.definition = "light"
    return run

def _matmul(plan):
    for dtype in plan.params["dtypes"]:
        for size in plan.params["sizes"]:
            yield Case(f"{dtype}/{size}", _product(size), brief=True)

def _transfer(plan):
    yield Case("create", lambda _: None)
    yield Case("floats/10", lambda _: randn(10), brief=True)
    yield Case("subclass", lambda _: None)

for _check in catalogue.CHECKS:
    _nothing = SimpleNamespace(cases=lambda _: [Case("nothing", lambda _: None, brief=True)])
    sys.modules.setdefault(_check.module, _nothing)
sys.modules["apufleet_checks.benchmarks.matmul"] = SimpleNamespace(cases=_matmul)
sys.modules["apufleet_checks.transfer"] = SimpleNamespace(cases=_transfer)
"""


def _write_torch(directory, source):
    (torch := directory / "torch").mkdir(parents=True)
    (torch / "__init__.py").write_text(source)
    (torch / "version.py").write_text('__version__ = "2.4.0+light"\nhip = cuda = None\n')


class LightPython(PlantedPython):
    """Runs `probe`, `transfer` and `matmul` without their arithmetic, and passes other checks.

    As in the real checks, each step of a product calls torch.mm, and transfer/floats/10 calls
    torch.randn, so that a fault can be planted there.
    """

    def __init__(self, directory, fault="pass", shell=""):
        super().__init__(directory, fault, shell)
        _write_torch(directory, _TORCH + _CHECKS)


@pytest.fixture
def light(tmp_path):
    return LightPython(tmp_path / "light")


def write_config(directory, check, python=sys.executable, **env):
    """An agent's config, with that runtime and with `check`, a module's source, as "site"."""
    _write_torch(directory / "packages", _TORCH)
    (directory / "check.py").write_text(check)
    pairs = {"PYTHONPATH": directory / "packages", **env}.items()
    variables = ", ".join(f"{name} = {json.dumps(str(value))}" for name, value in pairs)
    (config := directory / "agent.toml").write_text(
        f"[runtimes.default]\npython = {json.dumps(str(Path(python)))}\n"
        f'device = "cpu"\nenv = {{ {variables} }}\n'
        '[checks.site]\nfile = "check.py"\nsummary = "For a test."\n'
    )
    return config
