"""The code that makes a recipe's inputs and runs it. A probe runs the same lines as the script."""

import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from apufleet_checks.calls import references
from apufleet_checks.calls.call import Call, mapped
from apufleet_checks.repro.catching import TENSORS
from apufleet_checks.repro.recipes import Layout, Operand, Recipe, operands_in

WIDTH = 100
# Fills the gaps of a layout, so that a kernel which reads them gives itself away.
_STRIDED = '''\
def strided(x, strides, offset):
    """The same values, as a view into a larger buffer."""
    span = offset + 1 + sum((size - 1) * stride for size, stride in zip(x.shape, strides))
    return x.new_full([span], 77).as_strided(x.shape, strides, offset).copy_(x)'''
_MEMORY_FORMATS = {(0, 2, 3, 1): "channels_last", (0, 2, 3, 4, 1): "channels_last_3d"}
_DEFAULT_TYPES = (torch.float32, torch.int64, torch.bool)


def imports(recipe: Recipe) -> list[str]:
    attention = ["from torch.nn.attention import SDPBackend, sdpa_kernel"]
    return ["import torch", *attention * recipe.is_attention]


def inputs(recipe: Recipe) -> str:
    lines = [*recipe.switches, f'device = "{recipe.device}"']
    if any(not each.values for each in recipe.operands):
        lines.append(f'saved = torch.load(Path(__file__).with_name("{TENSORS}"))')
    if any("{shape}" in each.values for each in recipe.operands):
        lines.append(f"torch.manual_seed({recipe.seed})")
    return "\n".join(lines + [f"{each.name} = {_values(each)}" for each in recipe.operands])


def functions(recipe: Recipe, with_reference: bool) -> list[str]:
    """Define `compute`, and whatever else `on_device` and `in_float64` call."""
    found = [_STRIDED] * any("strided(" in _placed(each, False) for each in recipe.operands)
    found.append(_function("compute", recipe, _body(recipe, recipe.call)))
    if with_reference and (wide := _reference(recipe)):
        found.append(_function("reference", recipe, wide))
    return found


def on_device(recipe: Recipe) -> str:
    overwritten = recipe.call.op._schema.is_mutable
    return _call("compute", (_placed(each, overwritten) for each in recipe.operands))


def in_float64(recipe: Recipe) -> str:
    def widened(operand: Operand) -> str:
        text = operand.name
        if operand.dtype.is_floating_point and operand.dtype != torch.float64:
            text += ".double()"
        elif recipe.call.op._schema.is_mutable:
            text += ".clone()"
        return text + _expansion(operand)

    return _call("reference" if _reference(recipe) else "compute", map(widened, recipe.operands))


def title(recipe: Recipe) -> str:
    """Name the operator as its script calls it."""
    if recipe.is_attention:
        part = "'s backward pass" * ("backward" in recipe.name)
        return f"scaled_dot_product_attention{part}, with the {_backend(recipe)} back end,"
    return _name(recipe.call, recipe.public)


def has_public_name(recipe: Recipe) -> bool:
    own = getattr(torch._C._VariableFunctions, recipe.name, None)
    return own is not None and getattr(torch, recipe.name, None) is own


def _values(operand: Operand) -> str:
    shape = operand.stored_shape
    window = f"[{', '.join(f':{size}' for size in shape)}]" * bool(shape)
    if not operand.values:
        return f'saved["{operand.name}"]{window}.to({operand.dtype}).contiguous()'
    text = operand.values.format(shape=list(shape), limit=operand.limit, window=window)
    if operand.dtype in _DEFAULT_TYPES or "dtype" in text:
        return text
    return (text if text.endswith(")") else f"({text})") + f".to({operand.dtype})"


def _placed(operand: Operand, copy: bool) -> str:
    text = operand.name + (".clone()" * copy if operand.on_host else ".to(device)")
    if copy and not operand.on_host:
        text = f"{operand.name}.to(device, copy=True)"
    layout, dims = operand.layout, len(operand.shape)
    is_dense = not (layout.gaps or layout.offset)
    if is_dense and layout.order == (*range(dims - 2), dims - 1, dims - 2):
        text += ".mT.contiguous().mT"
    elif is_dense and layout.order in _MEMORY_FORMATS:
        text += f".contiguous(memory_format=torch.{_MEMORY_FORMATS[layout.order]})"
    elif layout != Layout(expanded=layout.expanded):
        text = f"strided({text}, {list(layout.strides(operand.stored_shape))}, {layout.offset})"
    return text + _expansion(operand)


def _expansion(operand: Operand) -> str:
    return f".expand({list(operand.shape)})" * (operand.shape != operand.stored_shape)


def _function(name: str, recipe: Recipe, body: str) -> str:
    heading = _call(f"def {name}", (each.name for each in recipe.operands))
    return f"{heading}:\n{textwrap.indent(body, '    ')}"


def _reference(recipe: Recipe) -> str:
    """Return the body for float64, if it is not the same."""
    call = recipe.call
    wide = references.for_cpu(Call(call.op, mapped(call.arguments, references.widened), False))
    return "" if (body := _body(recipe, wide)) == _body(recipe, call) else body


def _body(recipe: Recipe, call: Call) -> str:
    if recipe.is_attention:
        return "\n".join(_attention(recipe))
    schema, words, by_position = call.op._schema, [], True
    for at, argument in enumerate(schema.arguments):
        value = call.arguments.get(argument.name)
        is_given = argument.name in call.arguments
        by_position &= is_given and not argument.kwarg_only
        by_position &= not at or value is None or any(operands_in(value))
        if is_given:
            words.append(_literal(value) if by_position else f"{argument.name}={_literal(value)}")
    text = _call(_name(call, recipe.public), words)
    if not schema.returns:
        changed = (each for each in schema.arguments if each.alias_info)
        written = list(operands_in([call.arguments.get(each.name) for each in changed]))
        return f"{text}\nreturn {written[recipe.result].name}" if written else text
    is_one = len(schema.returns) == 1 and not isinstance(schema.returns[0].type, torch.ListType)
    return f"return {text}" + ("" if is_one else f"[{recipe.result}]")


def _attention(recipe: Recipe) -> Iterator[str]:
    """As a program calls it, since each back end's own operators exist for one device only."""
    given = recipe.arguments
    options = {
        "attn_mask": given.get("attn_mask", given.get("attn_bias")),
        "is_causal": given.get("is_causal"),
        "scale": given.get("scale"),
        "dropout_p": given.get("dropout_p"),
        "enable_gqa": given["query"].shape[1] != given["key"].shape[1],
    }
    words = ["query", "key", "value", *(f"{k}={_literal(v)}" for k, v in options.items() if v)]
    own = f"SDPBackend.{_backend(recipe).upper()}_ATTENTION"
    upstream = given.get("grad_out", given.get("grad_out_"))
    if upstream:
        yield "query, key, value = (x.detach().requires_grad_() for x in (query, key, value))"
    yield f"backend = SDPBackend.MATH if query.dtype == torch.float64 else {own}"
    yield "with sdpa_kernel(backend):"
    text = _call("out = torch.nn.functional.scaled_dot_product_attention", words)
    yield textwrap.indent(text, "    ")
    if upstream:
        wanted = ("query", "key", "value")[recipe.result]
        yield f"return torch.autograd.grad(out, {wanted}, {upstream.name})[0]"
    else:
        yield "return out"


def _backend(recipe: Recipe) -> str:
    return recipe.name.split("_")[4]


def _name(call: Call, public: bool) -> str:
    return f"torch.{call.name}" if public else f"torch.ops.{call.op}".removesuffix(".default")


def _literal(value: Any) -> str:
    if isinstance(value, Operand):
        return value.name
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    text = repr(value)
    return f'float("{text}")' if text.lstrip("-") in ("inf", "nan") else text


def _call(function: str, arguments: Iterable[str]) -> str:
    words = list(arguments)
    # Leaves room for an indent and an assignment.
    if len(line := f"{function}({', '.join(words)})") <= WIDTH - 24:
        return line
    rows = ["   "]
    for word in words:
        if len(rows[-1]) + len(word) > WIDTH - 12 and rows[-1].strip():
            rows.append("   ")
        rows[-1] += f" {word},"
    return "\n".join([f"{function}(", *rows, ")"])
