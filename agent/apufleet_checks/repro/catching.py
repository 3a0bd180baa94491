"""Notes a watched program's suspect calls in a folder, where they outlive a crash."""

import contextlib
import json
import keyword
import os
import pickle
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from apufleet_checks import variables
from apufleet_checks.calls import references, traits
from apufleet_checks.calls.call import Call, mapped
from apufleet_checks.calls.references import ATTENTION
from apufleet_checks.repro import VARIABLES
from apufleet_checks.repro.recipes import Layout, Operand, Recipe

TENSORS = "inputs.pt"
# The first call with a wrong result, the last that raised, and the last to begin.
WRONG, RAISED, LAST = "wrong", "raised", "last"
# A script decides these by itself.
_LEFT_OUT = ("device", "layout", "pin_memory", "generator", "non_blocking")
# The rest comes from attention's forward pass, which a script runs again.
_OF_ATTENTION = ("grad_out", "grad_out_", "query", "key", "value", "attn_mask", "attn_bias")
_TAKEN = ("device", "torch", "compute", "reference", "saved", "got", "want", "error", "wrong")
# Elements. Any alignment that a kernel asks for divides this.
_ALIGNMENT = 64
_SAMPLE = 1 << 16
_FEW = 64


class Catcher:
    def __init__(self, directory: Path, of_a_case: bool = False) -> None:
        """`of_a_case` leaves out calls in float64, which are the case's own reference."""
        self._directory, self._of_a_case = directory, of_a_case
        self._has_wrong = False
        # Whether a call is judged each time that it comes, and not just the first.
        self.judges_repeats = False

    def wants(self, tensors: list[Tensor]) -> bool:
        if not self._of_a_case:
            return True
        return not self._has_wrong and all(each.dtype != torch.float64 for each in tensors)

    def begins(self, call: Call, copied: Call) -> None:
        """`copied` has the call's inputs on the CPU, or is the call itself."""
        with contextlib.suppress(Exception):
            if not (path := self._directory / VARIABLES).exists():
                path.write_text(json.dumps(variables.that_matter(os.environ)))
            self._write(LAST, _recipe(call, copied))

    def raised(self) -> None:
        with contextlib.suppress(OSError):
            (self._directory / LAST).replace(self._directory / RAISED)

    def wrong(self, call: Call, copied: Call, result: int) -> None:
        if self._has_wrong:
            return
        self._has_wrong = True
        # The program must not notice, even if the disk is full.
        with contextlib.suppress(Exception):
            recipe = replace(_recipe(call, copied), result=result)
            real = zip(recipe.operands, _kept(copied).tensors, strict=True)
            torch.save({it.name: tensor for it, tensor in real}, self._directory / TENSORS)
            self._write(WRONG, recipe)

    def _write(self, name: str, recipe: Recipe) -> None:
        (self._directory / name).write_bytes(pickle.dumps(recipe))


def caught(directory: Path, kind: str) -> Recipe | None:
    try:
        recipe: Recipe = pickle.loads((directory / kind).read_bytes())
    except (OSError, EOFError, pickle.UnpicklingError):
        return None
    if kind == WRONG:
        return recipe
    # Only a wrong call has left its tensors.
    return recipe.with_operands(lambda each: replace(each, values=each.draws[-1]))


def settings() -> dict[str, str]:
    """Return the variables that may matter, without paths, which mean nothing elsewhere."""
    return {key: it for key, it in variables.that_matter(os.environ).items() if "/" not in it}


def _kept(call: Call) -> Call:
    is_attention = ATTENTION.fullmatch(call.name)
    arguments = {
        name: value
        for name, value in call.arguments.items()
        if name not in _LEFT_OUT
        if not is_attention or name in _OF_ATTENTION or not isinstance(value, Tensor)
    }
    return Call(call.op, arguments, call.on_gpu)


def _recipe(call: Call, copied: Call) -> Recipe:
    call, values = _kept(references.with_rounded_numbers(call)), iter(_kept(copied).tensors)
    device = next(each.device for each in call.tensors if each.is_cuda == call.on_gpu)

    def described(name: str, value: Any) -> Any:
        name = "x" if name == "self" else name + "_" * (keyword.iskeyword(name) or name in _TAKEN)
        numbers = iter(range(len(value))) if isinstance(value, list | tuple) else iter([""])

        def of_item(item: Any) -> Any:
            if not isinstance(item, Tensor):
                return item
            draws, limit = _draws(next(values))
            return Operand(
                f"{name}{next(numbers)}",
                tuple(item.shape),
                item.dtype,
                _layout(item),
                draws=draws,
                limit=limit,
                on_host=item.device != device,
            )

        return mapped(value, of_item)

    return Recipe(
        str(call.op),
        {name: described(name, value) for name, value in call.arguments.items()},
        str(device).removesuffix(":0"),
        switches=_switches(call),
        variables=settings(),
    )


def _layout(tensor: Tensor) -> Layout:
    shape, strides, dims = tensor.shape, tensor.stride(), range(tensor.dim())
    offset = int(tensor.storage_offset()) % _ALIGNMENT
    if tensor.is_contiguous():
        return Layout(offset=offset)
    expanded = tuple(dim for dim in dims if not strides[dim] and shape[dim] > 1)
    real = sorted(set(dims) - set(expanded), key=lambda d: (-strides[d], shape[d] == 1, d))
    others = iter(real)
    order = tuple(dim if dim in expanded else next(others) for dim in dims)
    gaps, span = [0] * len(dims), 1
    for dim in (each for each in reversed(real) if shape[each] > 1):
        gaps[dim] = max(strides[dim] - span, 0)
        span = (span + gaps[dim]) * shape[dim]
    return Layout(
        () if order == tuple(dims) else order, tuple(gaps) if any(gaps) else (), offset, expanded
    )


def _draws(tensor: Tensor) -> tuple[tuple[str, ...], int]:
    """Return code for random values like these, and the limit of integers."""
    if tensor.dtype == torch.bool:
        return ("torch.rand({shape}) < 0.5",), 0
    if not tensor.numel() or tensor.is_complex():
        return ("torch.randn({shape})",), 0
    if not tensor.is_floating_point():
        drawn = f"torch.randint({int(tensor.min())}, {{limit}}, {{shape}})"
        # Offsets and lengths have an order that random ones lack.
        own = [f"torch.tensor({tensor.tolist()}){{window}}"] if tensor.numel() <= _FEW else []
        return (drawn, *own), int(tensor.max()) + 1
    sample = tensor.detach().flatten()[:: tensor.numel() // _SAMPLE + 1].cpu().double()
    sample = sample[sample.isfinite()]
    if len(sample) < 2:
        return ("torch.rand({shape}) + 0.5",), 0
    if (low := float(sample.min())) >= 0:
        alike = f"torch.empty({{shape}}).uniform_({low:.2g}, {float(sample.max()):.2g})"
        return ("torch.rand({shape}) + 0.5", alike), 0
    alike = f"torch.normal({float(sample.mean()):.2g}, {float(sample.std()):.2g}, {{shape}})"
    return ("torch.randn({shape})", alike), 0


def _switches(call: Call) -> tuple[str, ...]:
    """Return the lines that make another process choose the same kernel, as precisely."""
    backends, found = torch.backends, []
    if not call.on_gpu:
        return ()
    if traits.PRODUCT.fullmatch(call.name):
        library = str(backends.cuda.preferred_blas_library()).split(".")[-1].lower()
        found += [f'cuda.preferred_blas_library("{library}")'] * (library != "default")
        found += [f"cuda.matmul.allow_tf32 = {traits.allows_tf32(backends.cuda.matmul)}"]
        for kind, name in ((torch.float16, "fp16"), (torch.bfloat16, "bf16")):
            switch = f"allow_{name}_reduced_precision_reduction"
            if any(each.dtype == kind for each in call.floats):
                found.append(f"cuda.matmul.{switch} = {getattr(backends.cuda.matmul, switch)}")
    elif re.search("convolution|rnn", call.name):
        found.append(f"cudnn.allow_tf32 = {traits.allows_tf32(backends.cudnn)}")
        found += ["cudnn.enabled = False"] * (not backends.cudnn.enabled)
        found += ["cudnn.benchmark = True"] * backends.cudnn.benchmark
    return tuple(f"torch.backends.{line}" for line in found)
