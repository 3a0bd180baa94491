from apufleet_checks.cases import Case


def cases(plan):
    yield Case("counts", lambda trial: None)
