"""Captures from real machines. They belong to their publishers, so they are not kept here."""

import json

import pytest

from tests.support.programs import ROOT, missing

_DIRECTORY = ROOT.parent / "shared/captures"


def capture(name):
    if not _DIRECTORY.parent.is_dir():
        pytest.skip("the captures from real machines are not beside this checkout")
    if not (_DIRECTORY / name).exists():
        missing(f"{_DIRECTORY.parent} lacks the capture {name}")
    return _DIRECTORY / name


def capture_json(name):
    return json.loads(capture(name).read_text())
