"""`apufleet-agent capture`."""

from pathlib import Path

import click

from apufleet.errors import InvalidInput
from apufleet.options import Command, UserPath
from apufleet_agent.commands import options


@click.command(cls=Command)
@click.argument("file", type=UserPath(dir_okay=False), required=False)
@click.option("--output", "-o", type=UserPath(dir_okay=False), help="The same as FILE.")
@options.root
def capture(file: Path | None, output: Path | None, root: Path) -> None:
    """Write the files that the agent reads into FILE, for a bug report.

    The default is apufleet-capture.tar.gz. It has no host names, user names or serial numbers, and
    once it is unpacked, --root replays it.
    """
    from apufleet.printing.terminal import print_text
    from apufleet_agent.doctor.capture import TOP, archive, gather

    path = file or output or Path(f"{TOP}.tar.gz")
    contents, missing = gather(root)
    try:
        with path.open("xb") as target:
            target.write(archive(contents, missing))
    except FileExistsError:
        raise InvalidInput(f"{path} exists already; remove it, or name another file") from None
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None
    print_text(f"Wrote {len(contents)} files to {path}. It names the programs that use the GPU.")
    for text in missing:
        print_text(f"Not captured: {text}.")
    print_text(f"To replay it: tar xf {path} && apufleet-agent status --root {TOP}")
