"""One request for each of several names, as in `apufleet cancel ID...`."""

import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

import click
from google.protobuf.message import Message

from apufleet.errors import Exit, InvalidInput
from apufleet.printing import json_form
from apufleet.printing.terminal import print_line, print_text

M = TypeVar("M", bound=Message)


def for_each(
    names: Sequence[str], request: Callable[[str], M], tell: Callable[[M], str], *, as_json: bool
) -> None:
    """A refusal does not stop the others. JSON is an object for one name, and else an array."""
    done = []
    for name in names:
        try:
            done.append(request(name))
        except InvalidInput as error:
            print_line(f"Error: {error}", err=True)
            continue
        if not as_json:
            print_text(tell(done[-1]))
    if as_json and done:
        click.echo(json_form.dumps(done if len(names) > 1 else done[0]))
    if len(done) < len(names):
        sys.exit(Exit.USAGE)
