"""`apufleet-agent run`, and results in the form that is handiest to assert on."""

import json
import sys

from tests.support.fleet import run

# The least work that still reaches torch.mm.
TINY = ("--param", "sizes=16", "--param", "dtypes=fp32", "--param", "steps=1")


def run_locally(directory, *arguments, python=sys.executable, root=None, **options):
    """Return the exit status and the job. Unless given a root, it sees a host with no GPU."""
    if root is None:
        root = directory / "empty-root"
        root.mkdir(exist_ok=True)
    places = ["--root", root, "--state-dir", directory / "state"]
    runtime = ["--python", python] if python else []
    done = run("apufleet-agent", "run", "--json", *places, *runtime, *arguments, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def cases_of(job):
    return {case["id"]: case for case in job["cases"]}


def verdicts_of(job):
    return {case["id"]: case["verdict"].removeprefix("VERDICT_").lower() for case in job["cases"]}
