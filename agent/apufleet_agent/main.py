"""The `apufleet-agent` command."""

import click

from apufleet.options import Program
from apufleet_agent.commands import (
    capture,
    doctor,
    health,
    hold,
    run,
    serve,
    status,
    survey,
    verify,
)


@click.group(
    "apufleet-agent",
    cls=Program,
    tables=["runtimes", "checks", "probes", "idle"],
    # For `apufleet up`, which shares the agent's config.
    passes_over=["notify"],
)
def main() -> None:
    """Export this host's GPU telemetry, and check its GPU stack."""


main.add_command(serve.serve)
main.add_command(run.run)
main.add_command(verify.verify)
main.add_command(doctor.doctor)
main.add_command(status.status)
main.add_command(health.health)
main.add_command(hold.hold)
main.add_command(capture.capture)
main.add_command(survey.survey)
