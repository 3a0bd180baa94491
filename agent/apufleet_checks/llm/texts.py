"""The texts that are forced through each model, with the log-probabilities that are right."""

import base64
import struct
from dataclasses import dataclass

from apufleet_checks.llm.models import TOKENS, Model

# A stored log-probability is a 16-bit count of these steps below 0.
STEP = 1 / 2048


@dataclass(frozen=True)
class Text:
    prompt: list[int]
    forced: list[int]
    # For each forced token, the log-probability of every token in its place.
    expected: list[list[float]]

    @property
    def prompt_text(self) -> str:
        return "".join(TOKENS[token] for token in self.prompt)

    @property
    def forced_text(self) -> str:
        return "".join(TOKENS[token] for token in self.forced)


def texts(model: Model) -> list[Text]:
    """One text, or four different ones for a model that takes parallel requests."""
    return _stored(model.name)


def long_text(model: Model) -> Text:
    """A prompt of more than two default micro-batches. Only dense-f16 has one."""
    return _stored(f"{model.name} long")[0]


def _stored(key: str) -> list[Text]:
    # Imported late: it is large, and the script that writes it imports this module.
    from apufleet_checks.llm.references import TEXTS

    return [decode(*entry) for entry in TEXTS[key]]


def decode(prompt: str, forced: str, table: str) -> Text:
    """White space in the arguments is only layout."""
    prompt, forced, table = ("".join(each.split()) for each in (prompt, forced, table))
    rows = struct.iter_unpack(f"<{len(TOKENS)}H", base64.b85decode(table))
    expected = [[-steps * STEP for steps in row] for row in rows]
    return Text(list(map(TOKENS.index, prompt)), list(map(TOKENS.index, forced)), expected)
