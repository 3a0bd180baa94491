"""--workarounds and --repro: what follows a local job's failures."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from apufleet import follow_ups
from apufleet.errors import InvalidInput
from apufleet.options import UserPath
from apufleet.printing.terminal import print_line
from apufleet.v1.job_pb2 import JOB_STATE_CANCELLED, FollowUp, Job, JobSpec
from apufleet.v1.result_pb2 import CaseResult

# Each takes minutes, and many failures most likely have one cause.
_MOST_FOLLOWED = 3

repro = click.option(
    "--repro",
    type=UserPath(file_okay=False),
    metavar="DIR",
    help="After a failure, write a short script that shows it, and report.md, in this new folder.",
)
workarounds = click.option(
    "--workarounds", is_flag=True, help="After a failure, find the switches that cure it."
)


def follow(
    jobs: Sequence[Job],
    kinds: Sequence[FollowUp.Kind.ValueType],
    run: Callable[[JobSpec], Job],
    directory: Path | None,
    allow_reset: bool,
) -> None:
    """Note the answers in the failing cases' details, and put scripts into the folder."""
    from apufleet.printing.troubles import alike

    leads = [
        (job, case)
        for job in jobs
        if job.state != JOB_STATE_CANCELLED
        for group in alike([job])
        for case in [each.case for each in group if follow_ups.can_follow(each.case)][:1]
    ][:_MOST_FOLLOWED]
    for job, case in leads:
        for kind in kinds:
            name = follow_ups.CHECKS[kind]
            try:
                spec = follow_ups.spec_for(job, case, kind, allow_reset=allow_reset)
            except InvalidInput as error:
                case.details[name] = str(error)
                continue
            doing = "Making a script for" if kind == FollowUp.KIND_REPRO else "Trying switches on"
            print_line(f"{doing} {case.id}.", err=True)
            follow_ups.note(case, ended := run(spec))
            if directory and (answer := follow_ups.answer_of(ended)):
                own = directory / case.id.replace("/", "-") if leads[1:] else directory
                _save(case, answer, own)
            if ended.state == JOB_STATE_CANCELLED or any(it.harm.reason for it in ended.attempts):
                return


def _save(case: CaseResult, answer: CaseResult, directory: Path) -> None:
    if not (script := answer.details.get(follow_ups.SCRIPT)):
        return
    # The same case may have failed on two devices.
    while directory.is_dir() and any(directory.glob("repro.*")):
        directory = directory.with_name(f"{directory.name}-again")
    follow_ups.write(path := directory / follow_ups.script_name(script), script)
    case.details[follow_ups.FILES] = str(path)
    if files := answer.details.get(follow_ups.FILES):
        try:
            shutil.copytree(
                files, directory, symlinks=True, dirs_exist_ok=True, copy_function=shutil.copyfile
            )
        except OSError as error:
            raise InvalidInput(f"cannot copy the script's files from {files}: {error}") from None
        shutil.rmtree(files, ignore_errors=True)
