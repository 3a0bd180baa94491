"""`apufleet-agent status`."""

import itertools
import sys
import time
from pathlib import Path

import click

from apufleet.options import Command, config_file
from apufleet_agent.commands import options

# The firmware filters its values over a second, so sampling more often shows nothing new.
_WATCH_SECONDS = 1
_FIRST_SECONDS = 0.25


@click.command(cls=Command)
@click.option("--watch", is_flag=True, help="Follow the host, once a second, until interrupted.")
@options.agents_state_dir
@options.root
def status(watch: bool, state_dir: Path, root: Path) -> None:
    """Show this host's GPU, its users and its checks on one screen."""
    from apufleet.printing.terminal import Styled, print_line, print_table, print_text, safe
    from apufleet.printing.words import state_name
    from apufleet_agent.health import status_screen
    from apufleet_agent.health.gathering import gather
    from apufleet_agent.holds.files import active_holds
    from apufleet_agent.idleness.observer import Observer
    from apufleet_agent.idleness.states import Judgement, advance
    from apufleet_agent.idleness.thresholds import load_thresholds
    from apufleet_agent.telemetry.sampler import Sampler

    sampler, limits = Sampler(root), load_thresholds(config_file(), settle=0)
    observer = Observer(sampler)
    judgement, sample = advance(Judgement(), observer.observe(), limits), sampler.sample()
    time.sleep(_FIRST_SECONDS)
    while True:
        judgement = advance(judgement, observer.observe(), limits)
        before, sample = sample, sampler.sample()
        evidence = gather(state_dir, root)
        if held := active_holds(state_dir):
            summary = f"held: {held[0].description}"
        elif evidence.has_agent:
            summary = f"{evidence.saved.state}: {evidence.saved.state_reason}"
        else:
            summary = f"{state_name(judgement.state)} at this moment: {judgement.reason}"
        spots = sampler.blind_spots(sample)
        rows = status_screen.rows(before, sample, spots, evidence, summary)
        if watch:
            click.clear()
        for is_heading, group in itertools.groupby(rows, lambda row: not row[0]):
            if is_heading:
                for _, text in group:
                    print_text(Styled(text, "bold"))
            else:
                print_table(([Styled(title, "dim"), safe(text)] for title, text in group), indent=2)
        if not watch:
            return
        print_line()
        sys.stdout.flush()
        time.sleep(_WATCH_SECONDS)
