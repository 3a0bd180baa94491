"""Whether the host's own fp32 matrix product can be trusted at its default number of threads.

A threaded SGEMM has been seen to corrupt one element in two hundred.
"""

from collections.abc import Iterator

import torch

from apufleet_checks.cases import Case, Failure, Plan, Trial
from apufleet_checks.devices import CPU
from apufleet_checks.judging.comparisons import compare, relative_error
from apufleet_checks.judging.inputs import Input
from apufleet_checks.judging.problems import Problem
from apufleet_checks.judging.runs import Run

# A race between threads does not show in every call.
_CALLS = 3


def cases(plan: Plan) -> Iterator[Case]:
    yield Case("fp32-gemm", _gemm, brief=True, on_device=False)


def _gemm(trial: Trial) -> None:
    # Large enough that a BLAS uses every thread it has.
    size = trial.plan.sized(2048, 768)
    trial.require_memory(device=0, host=80 * size * size)
    inputs = {"a": Input((size, size)), "b": Input((size, size))}
    problem = Problem("mm", inputs, lambda a, b: a @ b, length=size, even=True, backward=False)
    run = Run(trial, problem, torch.float32)
    expected = run.expectations()["output"]
    threads = torch.get_num_threads()
    for call in range(1, _CALLS + 1):
        got = run.on(CPU)["output"]
        if (found := compare(got, expected)).complaint:
            trial.details |= {"op": f"{problem} in fp32", "where": found.where}
            trial.details["fix"] = (
                "set OPENBLAS_NUM_THREADS=2 (MKL_NUM_THREADS=2 with MKL); if the fault stays, "
                "suspect the CPU or its memory"
            )
            raise Failure(
                f"the CPU's own fp32 product is wrong in {found.wrong_share * 100:.3g} % of its "
                f"elements at {threads} threads (call {call}); try OPENBLAS_NUM_THREADS=2. "
                f"It {found.complaint}"
            )
    trial.measure("tolerance_used", found.used, "1")
    trial.measure("relative_error", relative_error(got, expected.values), "")
    trial.message = f"right at {threads} threads"
