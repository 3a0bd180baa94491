"""The fields that stored rows and older agents give only through their text."""

import pytest

from apufleet import case_fields, verdicts
from apufleet.v1.result_pb2 import CaseResult, CaseRole, Withheld
from apufleet_checks.catalogue import CHECKS

# As 0.1.0 wrote them.
QUARANTINED = "not run: it is quarantined on this stack, since a reset; see `apufleet quarantine`"
HAZARDOUS = "not run unattended while a model is resident, since it has hung GPUs; use --now"


def fields(**values):
    withheld, role = case_fields.of(CaseResult(**values))
    return Withheld.Name(withheld), CaseRole.Name(role)


@pytest.mark.parametrize(
    ("verdict", "message", "withheld"),
    [
        ("WARN", QUARANTINED, "QUARANTINED"),
        ("SKIP", HAZARDOUS, "HAZARDOUS"),
        ("FAIL", QUARANTINED, "UNSPECIFIED"),
        ("WARN", f"known issue (x): {QUARANTINED}", "UNSPECIFIED"),
        ("SKIP", "needs more memory", "UNSPECIFIED"),
    ],
)
def test_an_old_message_says_why_a_case_was_withheld(verdict, message, withheld):
    assert fields(verdict=f"VERDICT_{verdict}", message=message)[0] == f"WITHHELD_{withheld}"


@pytest.mark.parametrize(
    ("case_id", "role"),
    [
        ("mine/import-torch", "first_use"),
        ("matmul/open-device", "first_use"),
        ("matmul/list-cases", "unspecified"),
        ("mine/kernel", "unspecified"),
        ("mine/support", "unspecified"),
        # A role that the id does not give would be lost in the database.
        *((f"{check.name}/{name}", role) for check in CHECKS for name, role in check.roles),
    ],
)
def test_an_id_gives_its_role(case_id, role):
    assert fields(id=case_id)[1] == f"CASE_ROLE_{role.upper()}"


def test_a_field_that_is_set_needs_no_text():
    values = {"withheld": "WITHHELD_QUARANTINED", "role": "CASE_ROLE_BACKEND_LIST"}
    assert fields(id="a/import-torch", **values) == tuple(values.values())
    _, reason = verdicts.judge([CaseResult(id="a/b", verdict="VERDICT_WARN", **values)])
    assert reason.startswith("nothing was tested")
