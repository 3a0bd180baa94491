"""The manual's commands, for tests that run them as they stand there."""

import re

from tests.support.programs import ROOT


def blocks(page):
    return re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.S)


def block_with(page, words):
    (found,) = [block for block in blocks(page) if words in block]
    return found
