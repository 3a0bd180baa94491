"""One call of an operator, with a copy of its real inputs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from apufleet_checks.devices import DTYPES

_SHORT_NAMES = {kind: name for name, kind in DTYPES.items()}


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each item of nested lists and dictionaries."""
    if isinstance(value, dict):
        return {name: mapped(item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [mapped(item, change) for item in value]
    return change(value)


def type_name(dtype: torch.dtype) -> str:
    return _SHORT_NAMES.get(dtype, str(dtype).removeprefix("torch."))


@dataclass(frozen=True)
class Call:
    op: Any
    # By their names in the operator's schema, without those that were left at their default.
    arguments: dict[str, Any]
    on_gpu: bool

    @classmethod
    def of(cls, op: Any, args: Any, kwargs: Any, on_gpu: bool) -> "Call":
        names = (each.name for each in op._schema.arguments)
        return cls(op, dict(zip(names, args, strict=False)) | kwargs, on_gpu)

    @property
    def name(self) -> str:
        """Such as "addmm"."""
        return str(self.op.overloadpacket.__name__)

    @property
    def tensors(self) -> list[Tensor]:
        return list(tensors_in(self.arguments))

    @property
    def floats(self) -> list[Tensor]:
        return [each for each in self.tensors if each.is_floating_point()]

    def copied(self) -> "Call":
        """With its tensors on the CPU, where the operator cannot overwrite them."""

        def copy(item: Any) -> Any:
            return item.detach().to("cpu", copy=True) if isinstance(item, Tensor) else item

        return Call(self.op, mapped(self.arguments, copy), self.on_gpu)

    def run(self) -> Any:
        """Call the operator with those of the arguments that it takes."""
        op, args, kwargs = self.op, [], {}
        for each in op._schema.arguments:
            if each.name in self.arguments and each.kwarg_only:
                kwargs[each.name] = self.arguments[each.name]
            elif not each.kwarg_only:
                args.append(self.arguments.get(each.name, each.default_value))
        return op(*args, **kwargs)

    def written(self) -> list[Tensor]:
        """Return the arguments that the operator changes in place."""
        changed = (
            a.name for a in self.op._schema.arguments if a.alias_info and a.alias_info.is_write
        )
        return [each for name in changed for each in tensors_in(self.arguments.get(name))]

    def results(self, returned: Any) -> list[Tensor | None]:
        if returned is None:
            return [*self.written()]
        items = returned if isinstance(returned, list | tuple) else [returned]
        return [item if isinstance(item, Tensor) else None for item in items]

    def __str__(self) -> str:
        shown = (f"{name}={_shown(value)}" for name, value in self.arguments.items())
        return f"{self.name}({', '.join(shown)})"


def _shown(value: Any) -> str:
    if isinstance(value, Tensor):
        layout = "" if value.is_contiguous() else f" with strides {list(value.stride())}"
        return f"{type_name(value.dtype)}{list(value.shape)}{layout}"
    if isinstance(value, list | tuple):
        more = [f"{len(value) - 4} more"] * (len(value) > 4)
        return f"[{', '.join([*map(_shown, value[:4]), *more])}]"
    return str(value)
