"""Whether notifications reach their receivers."""

from collections.abc import Iterable

import click

from apufleet.errors import Exit
from apufleet.printing import json_form, words
from apufleet.printing.terminal import Cell, Styled, print_table
from apufleet.v1.notification_pb2 import Receiver, TestReceiversResponse


def failures(receivers: Iterable[Receiver]) -> list[str]:
    """A line for each receiver that the last try did not reach."""
    return [
        f"{words.counted(each.waiting + each.dropped or each.failures, 'notification')} "
        f"not delivered to {each.name} since {words.age(each.failing_since)}: {each.error}"
        for each in receivers
        if each.error
    ]


def print_tests(response: TestReceiversResponse, *, as_json: bool) -> Exit:
    """Say what became of each test message, and return the command's exit status."""
    if as_json:
        click.echo(json_form.dumps(response))
    else:
        rows: list[list[Cell]] = [
            [each.receiver, Styled("delivered", "green")]
            if each.delivered
            else [each.receiver, Styled(f"not delivered: {each.error}", "red")]
            for each in response.tests
        ]
        print_table(rows)
    return Exit.OK if all(each.delivered for each in response.tests) else Exit.FAILED
