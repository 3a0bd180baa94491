"""The `attention` check."""


def cases(plan: object) -> list[object]:
    return []
