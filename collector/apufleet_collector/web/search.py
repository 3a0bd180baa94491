"""Finding hosts by what is typed into a search box: parts of names, and whole labels."""

import fnmatch
import re
from collections.abc import Collection, Iterator, Sequence

from apufleet.errors import InvalidInput
from apufleet_collector.views.fleet import HostSummary

# In characters: room for two of the longest labels.
_LONGEST = 800
# Phones type the curly ones.
_DOUBLE_QUOTES = '"\u201c\u201d'
_QUOTES = re.compile(f"[{_DOUBLE_QUOTES}'\u2018\u2019]")
_WORD = re.compile(rf"(?:[{_DOUBLE_QUOTES}][^{_DOUBLE_QUOTES}]*[{_DOUBLE_QUOTES}]|\S)+")


def matching(hosts: Sequence[HostSummary], typed: str) -> Sequence[HostSummary]:
    """Return the hosts that match every term."""
    if len(typed) > _LONGEST:
        raise InvalidInput(f"a search can have at most {_LONGEST} characters")
    if not typed.strip():
        return hosts
    labels = [{_plain(f"{key}={value}") for key, value in each.labels.items()} for each in hosts]
    terms = set(_terms(typed, set().union(*labels)))
    return [
        host
        for host, own in zip(hosts, labels, strict=True)
        if all(_matches(term, host.name.lower(), own) for term in terms)
    ]


def _plain(text: str) -> str:
    return " ".join(_QUOTES.sub("", text).lower().split())


def _terms(typed: str, labels: Collection[str]) -> Iterator[str]:
    """Split at spaces, except within quotes or within a label that some host has."""
    words = list(filter(None, map(_plain, _WORD.findall(typed))))
    while words:
        lengths = range(len(words), 1, -1) if "=" in words[0] else ()
        length = next((n for n in lengths if " ".join(words[:n]) in labels), 1)
        yield " ".join(words[:length])
        del words[:length]


def _matches(term: str, name: str, labels: Collection[str]) -> bool:
    if "=" in term:
        return term in labels
    in_part = any(term in text for text in (name, *labels))
    return in_part or fnmatch.fnmatchcase(name, term)
