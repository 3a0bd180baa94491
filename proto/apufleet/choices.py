"""Words from a fixed list, such as verdicts and states, as people type them."""

from collections.abc import Collection, Iterable

from apufleet.errors import InvalidInput, unknown

# The forms of one word. Each stands for whichever of them is in the list.
_FORMS = (
    ("pass", "passed", "passes", "passing"),
    ("warn", "warned", "warning"),
    ("fail", "failed", "failing", "failure"),
    ("error", "errored"),
    ("skip", "skipped"),
    ("cancelled", "canceled"),
    ("finished", "done"),
    ("acknowledged", "ack", "acked"),
    ("untested", "not-tested"),
)


def split(values: Iterable[str]) -> list[str]:
    """The items of an option that can be repeated, and can list several with commas."""
    return [item.strip() for value in values for item in value.split(",")]


def choose(kind: str, typed: str, known: Collection[str]) -> str:
    """The known word that was meant, whatever its case, number or tense."""
    word = typed.strip().lower().replace("_", "-").replace(" ", "-")
    for stem in (word, word.removesuffix("s")):
        for form in (stem, *(form for forms in _FORMS if stem in forms for form in forms)):
            if form in known:
                return form
    raise InvalidInput(unknown(kind, typed, known))
