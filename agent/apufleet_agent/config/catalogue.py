"""The checks' own catalogue, as the message that agent and collector validate jobs against."""

from dataclasses import asdict

from apufleet.v1.check_pb2 import Catalogue, Check, CheckKind, Parameter, Suite, Variable
from apufleet_checks import catalogue, variables


def describe() -> Catalogue:
    return Catalogue(
        checks=map(describe_check, catalogue.CHECKS),
        suites=[Suite(**asdict(suite)) for suite in catalogue.SUITES],
        variables=[Variable(**variable._asdict()) for variable in variables.SETTABLE],
        follows_up=True,
    )


def describe_check(check: catalogue.Check) -> Check:
    return Check(
        name=check.name,
        kind=CheckKind.Value(f"CHECK_KIND_{check.kind.upper()}"),
        summary=check.summary,
        needs=check.needs,
        parameters=[_parameter(parameter) for parameter in check.parameters],
    )


def _parameter(parameter: catalogue.Parameter) -> Parameter:
    return Parameter(**{**asdict(parameter), "type": f"PARAMETER_TYPE_{parameter.type.upper()}"})
