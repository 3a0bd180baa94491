"""Jobs with results that no worker produced, for the tests of printing."""

from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import CaseResult
from apufleet.verdicts import judge

STACK = {"digest": "d1" * 16, "components": {"torch": "2.12.0+rocm7.2", "firmware.mes": "0x80"}}
DTYPES = ("fp32", "fp16", "bf16")


def case(name, verdict="pass", message="", variant="", numbers=(), **details):
    return CaseResult(
        check=name.partition("/")[0],
        id=name,
        device="gpu:0",
        variant=variant,
        verdict=f"VERDICT_{verdict.upper()}",
        message=message,
        seconds=0.25,
        measurements=[{"name": n, "value": value, "unit": unit} for n, value, unit in numbers],
        details=details,
    )


def wrong(name, **fields):
    op = "mm(a[4096, 64], b[64, 8]) in fp16"
    return case(
        name,
        "fail",
        f"{op}: result has 12 wrong elements, the worst at 41 times its tolerance",
        numbers=[("tolerance_used", 41.0, "1")],
        op=op,
        where="rows 4090 to 4095",
        repeats="yes, with the same values",
        hint="try another BLAS",
        rerun=f"apufleet-agent run numerics --case {name} --seed 7",
        **fields,
    )


def job(*cases, events=(), variants=(), **fields):
    verdict, reason = judge(cases)
    spec = {"checks": ["correctness"], "runtime": "rocm", "devices": ["gpu"], "seed": 7}
    attempt = {"number": 1, "outcome": "ATTEMPT_OUTCOME_COMPLETED", "fingerprint": STACK}
    defaults = {
        "id": "0123456789abcdef",
        "host": "halo-1",
        "state": "JOB_STATE_FINISHED",
        "verdict": verdict,
        "reason": reason,
        "spec": {**spec, "variants": [{"env": env} for env in variants]},
        "attempts": [{**attempt, "kernel_events": events}],
    }
    return Job(cases=cases, **{**defaults, **fields})
