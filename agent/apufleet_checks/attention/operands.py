"""Values for attention's inputs: masks, and large logits whose right answer is beyond doubt."""

import math

import torch

from apufleet_checks.judging.inputs import Shape, Values, normal

# Stands for minus infinity in many models, and fits fp16 with room for a score.
_VERY_NEGATIVE = -30_000


# Each mask leaves every query a key, since torch's versions differ on a row with none.
def scattered(shape: Shape, generator: torch.Generator) -> torch.Tensor:
    draws = torch.rand(shape, generator=generator).double()
    return (draws < 0.6) | (draws == draws.amin(-1, keepdim=True))


def window(shape: Shape, generator: torch.Generator) -> torch.Tensor:
    """A band along the diagonal, so that whole tiles are masked before and after it."""
    queries, keys = shape[-2:]
    centres = torch.arange(queries)[:, None] * keys // queries
    return ((torch.arange(keys) - centres).abs() <= keys // 8).expand(shape).contiguous()


def padding(shape: Shape, generator: torch.Generator) -> torch.Tensor:
    """Sequences of unequal length, padded at both ends."""
    keys = shape[-1]
    start, cut = torch.randint(keys // 2 or 1, (2, *shape[:-1], 1), generator=generator)
    positions = torch.arange(keys)
    return torch.logical_and(positions >= start, positions < keys - cut // 2)


def bias(kept: Values, fill: float) -> Values:
    return lambda shape, generator: normal()(shape, generator).masked_fill(
        ~kept(shape, generator), fill
    )


MASKS: dict[str, Values] = {
    "boolean": scattered,
    "window": window,
    "padding": padding,
    "additive": normal(),
    "learned": normal(),
    "infinite": bias(window, -math.inf),
    "very-negative": bias(scattered, _VERY_NEGATIVE),
}


def constant(value: float) -> Values:
    return lambda shape, _: torch.full(shape, value)


def same_for_all_keys(shape: Shape, generator: torch.Generator) -> torch.Tensor:
    """Values whose weighted mean is the same however rounding settles a near tie of logits."""
    return normal()((*shape[:-2], 1, shape[-1]), generator).expand(shape).contiguous()


def peaked(keys: int, head: int, logit: float) -> tuple[Values, Values]:
    """Queries and keys such that one key wins each row by far, with a logit of this size.

    The keys are fixed patterns of signs, and each query copies one. Under a negative logit, three
    quarters of the channels disagree throughout, which puts every score as low or lower.
    """
    opposed = head * 3 // 4 if logit < 0 else 0
    size = math.sqrt(abs(logit) * math.sqrt(head) / abs(head - 2 * opposed))

    def patterns(sign: int) -> torch.Tensor:
        signs = torch.randint(2, (keys, head), generator=torch.Generator().manual_seed(0)) * 2 - 1
        signs[:, :opposed] = sign
        return signs.double() * size

    return (
        lambda shape, generator: patterns(-1)[torch.randint(keys, shape[:-1], generator=generator)],
        lambda shape, _: patterns(1).expand(shape).contiguous(),
    )
