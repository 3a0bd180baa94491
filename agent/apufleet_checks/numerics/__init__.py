"""The `numerics` check."""


def cases(plan: object) -> list[object]:
    return []
