"""The options that describe a job, the same for `apufleet submit` and `apufleet-agent run`."""

import functools
import re
from collections.abc import Callable
from typing import Any

import click

from apufleet.options import DURATION, PAIR, Parsed, as_mapping, parse_pair
from apufleet.specs import parse_devices
from apufleet.v1.job_pb2 import JobSpec, Variant


def parse_variant(text: str) -> Variant:
    """Read K=V[,K=V], or "default". A value may have commas, as in HIP_VISIBLE_DEVICES=0,1."""
    if text.strip() in ("", "default"):
        return Variant()
    pairs = [parse_pair(pair) for pair in re.split(r",(?=\s*\w+\s*=)", text)]
    return Variant(env=as_mapping(pairs, "the variant"))


DEVICES = Parsed("gpu[:N],cpu", parse_devices)

allow_reset = click.option(
    "--allow-reset",
    is_flag=True,
    help="Follow up even a case that has reset the GPU, which may then happen many times.",
)

_OPTIONS = (
    click.option(
        "--runtime",
        metavar="NAME",
        help="A runtime from the agent's config, or 'all' for a job in each of them.",
    ),
    click.option("--with-trial", is_flag=True, help="With --runtime all, trial runtimes too."),
    click.option("--device", type=DEVICES, help="Where to run; by default, the runtime's device."),
    click.option(
        "--param", type=PAIR, multiple=True, help="A check's parameter, such as sizes=1024,4096."
    ),
    click.option(
        "--case",
        type=Parsed("PATTERN", str),
        multiple=True,
        help="Only the cases that match, such as 'matmul/bf16/*'.",
    ),
    click.option("--env", type=PAIR, multiple=True, help="An allowed variable for the worker."),
    click.option(
        "--variant",
        type=Parsed("K=V[,K=V]", parse_variant),
        multiple=True,
        help="Run everything once under each variant; 'default' changes nothing.",
    ),
    click.option(
        "--seed", type=click.IntRange(0, 2**32 - 1), metavar="N", help="By default, a random one."
    ),
    click.option(
        "--timeout",
        type=DURATION,
        help="The time allowed for each check; by default, as long as it makes progress.",
    ),
    click.option(
        "--strict", is_flag=True, help="Fail on a known upstream fault, and not just warn."
    ),
)


def job_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the job options. The command gets them, and its `names` argument, as one `spec`."""

    @functools.wraps(command)
    def with_spec(**options: Any) -> Any:
        spec = JobSpec(
            checks=[name for names in options.pop("names") for name in names.split(",") if name],
            runtime=options.pop("runtime"),
            devices=options.pop("device"),
            params=as_mapping(options.pop("param"), "--param"),
            cases=options.pop("case"),
            env=as_mapping(options.pop("env"), "--env"),
            variants=options.pop("variant"),
            seed=options.pop("seed"),
            with_trial=options.pop("with_trial"),
            strict=options.pop("strict"),
        )
        if (timeout := options.pop("timeout")) is not None:
            spec.timeout.FromNanoseconds(round(timeout * 1e9))
        return command(spec=spec, **options)

    decorated: Callable[..., Any] = with_spec
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated
