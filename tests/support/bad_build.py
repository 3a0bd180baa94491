"""Real `correctness` results, of a healthy torch and of one that has no kernels for the device."""

import sys

from google.protobuf import json_format

from apufleet.v1.job_pb2 import Job
from tests.support import fleet
from tests.support.planted import PlantedPython

# The first operator of each computation under test raises, in ROCm's words.
_NO_KERNELS = '''
from torch.utils._python_dispatch import TorchDispatchMode
from apufleet_checks.judging import runs

class NoKernels(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        raise RuntimeError("""HIP error: invalid device function
HIP kernel errors might be asynchronously reported at some other API call, so the stacktrace \\
below might be incorrect.
For debugging consider passing AMD_SERIALIZE_KERNEL=3
Compile with `TORCH_USE_HIP_DSA` to enable device-side assertions.""")

def evaluate(problem, compute, tensors, upstream, real=runs.evaluate):
    if sys._getframe(1).f_code.co_name != "on":
        return real(problem, compute, tensors, upstream)
    with NoKernels():
        return real(problem, compute, tensors, upstream)

runs.evaluate = evaluate
'''


def passing(directory):
    return _run(directory, sys.executable, 0)


def failing(directory):
    return _run(directory, PlantedPython(directory / "bad-build", _NO_KERNELS), 1)


def _run(directory, python, status):
    options = ["--python", python, "--device", "cpu", "--state-dir", directory / "runs"]
    done = fleet.run("apufleet-agent", "run", "correctness", "--json", *options, timeout=900)
    assert done.returncode == status, done.stderr
    return json_format.Parse(done.stdout, Job())
