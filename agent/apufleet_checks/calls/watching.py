"""Sees every operator that a program calls, and has each distinct call judged once."""

import functools
import linecache
import math
import os
import re
import sys
import sysconfig
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from apufleet_checks.calls import judgement, references
from apufleet_checks.calls.call import Call, mapped, tensors_in, type_name
from apufleet_checks.calls.judgement import Judgement
from apufleet_checks.calls.outcomes import RAISED, Entry
from apufleet_checks.judging import blame
from apufleet_checks.judging.verdicts import GPU_ERROR
from apufleet_checks.repro.catching import Catcher

# Times that one call is judged again for a result that is not finite, while none is to blame.
_SECOND_LOOKS = 3
_NO_VALUES = ("empty", "new_", "resize", "set_", "_local_scalar", "_unsafe_view", "record_")
# They set or move values, so a repeat is not worth copying what it overwrites.
_ONLY_WRITES = (*judgement.OVERWRITES, "index_copy_", "masked_fill_")
# Bytes. A repeat that overwrites more is not looked at, since a copy might not fit on the GPU.
_LARGEST_COPY = 64 << 20
# Times that a call is put off for inputs that are not finite, as in a GradScaler's first steps.
_PUT_OFF = 20
_THREAD_START = "_bootstrap_inner"
_PLAIN = (Tensor, torch.nn.Parameter)
# A bad index, and tensors that overlap, which their copies do not.
_OWN_MISTAKE = re.compile("device-side assert|single memory location")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_LIBRARIES = (
    *(sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib")),
    os.path.dirname(torch.__file__),
)


class Watcher:
    """What the threads of one program share."""

    def __init__(
        self,
        device: torch.device,
        budget: int | None,
        note: Callable[[Entry], None],
        beat: Callable[[], None] = lambda: None,
        catcher: Catcher | None = None,
    ) -> None:
        """A `device` with no index stands for each GPU."""
        self._active = True
        self._device, self._budget, self._note, self._beat = device, budget, note, beat
        self._on_gpu, self._catcher = device.type == "cuda", catcher
        # By distinct call: how often it has been judged.
        self._looks: dict[Hashable, int] = {}
        self._put_off = Counter[Hashable]()

    def start(self) -> ExitStack:
        """Watch this thread, until the result is closed, and those that are started meanwhile."""

        def watched(thread: threading.Thread) -> None:
            # A mode that is left on a thread's stack can abort the process at its exit.
            with _Mode(self):
                begin(thread)

        def stop() -> None:
            self._active = False

        stack = ExitStack()
        stack.enter_context(_Mode(self))
        # Not `run`, which subclasses replace.
        begin = vars(threading.Thread)[_THREAD_START]
        setattr(threading.Thread, _THREAD_START, watched)
        stack.callback(setattr, threading.Thread, _THREAD_START, begin)
        stack.callback(stop)
        os.register_at_fork(after_in_child=stop)
        return stack

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        self._beat()
        tensors = [*tensors_in(args), *tensors_in(kwargs)]
        wanted = self._active and any(map(self._is_on_device, tensors))
        if not wanted or (self._catcher and not self._catcher.wants(tensors)):
            return op(*args, **kwargs)
        if not all(map(_is_plain, tensors)):
            self._pass_over(op, "it takes sparse, nested or subclassed tensors")
            return op(*args, **kwargs)
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            self._pass_over(op, "it is part of a captured graph")
            return op(*args, **kwargs)
        looks = self._looks.get(key := (op, _key(args), _key(kwargs)), 0)
        if not looks or (self._catcher and self._catcher.judges_repeats):
            self._looks[key] = 1
            return self._first(key, Call.of(op, args, kwargs, self._on_gpu), args, kwargs)
        if looks > _SECOND_LOOKS or op.overloadpacket.__name__ in _ONLY_WRITES:
            return op(*args, **kwargs)
        return self._again(key, op, args, kwargs)

    def _is_on_device(self, tensor: Tensor) -> bool:
        place, own = tensor.device, self._device
        return place.type == own.type and own.index in (None, place.index) and tensor.numel() > 0

    def _first(self, key: Hashable, call: Call, args: Any, kwargs: Any) -> Any:
        entry = _entry(call)
        self._note(entry._replace(verdict="running"))
        why_not = self._why_not(call)
        before = call if why_not else call.copied()
        if self._catcher:
            self._catcher.begins(call, before)
        try:
            returned = call.op(*args, **kwargs)
        except Exception as error:
            # Only if it ends the program, which may be trying what works.
            vars(error).setdefault("apufleet_entry", _of_error(entry, before, error, not why_not))
            self._note(entry._replace(verdict="raised"))
            if self._catcher:
                self._catcher.raised()
            raise
        found = (
            Judgement("skip", why_not) if why_not else self._judge(before, call.results(returned))
        )
        self._conclude(key, entry, found)
        self._catch(call, before, found)
        return returned

    def _again(self, key: Hashable, op: Any, args: Any, kwargs: Any) -> Any:
        """Run a call that has been judged, and judge it again only if its result is not finite."""
        call = Call.of(op, args, kwargs, self._on_gpu)
        before = call
        if op._schema.is_mutable:
            if sum(each.nbytes for each in call.written()) > _LARGEST_COPY:
                return op(*args, **kwargs)
            kept = {id(each): each.clone() for each in call.written()}
            before = Call(op, mapped(call.arguments, lambda it: kept.get(id(it), it)), call.on_gpu)
        returned = op(*args, **kwargs)
        results = call.results(returned)
        if all(map(_is_finite, results)) or self._why_not(call):
            return returned
        # Minus infinity is at home in masks.
        is_new_nan = any(map(_has_nan, results)) and not any(map(_is_spoilt, before.floats))
        if is_new_nan or all(map(_is_finite, before.floats)):
            self._looks[key] += 1
            if (found := self._judge(before := before.copied(), results)).verdict in (
                "fail",
                "warn",
            ):
                self._conclude(key, _entry(call), found)
                self._catch(call, before, found)
        return returned

    def _catch(self, call: Call, before: Call, found: Judgement) -> None:
        if self._catcher and found.verdict == "fail":
            self._catcher.wrong(call, before, found.result)

    def _conclude(self, key: Hashable, entry: Entry, found: Judgement) -> None:
        if found.message == judgement.NOT_FINITE:
            self._put_off[key] += 1
            self._looks[key] = int(self._put_off[key] > _PUT_OFF)
            if self._put_off[key] > 1:
                found = Judgement("put off")
        self._note(entry._replace(**found._asdict()))
        if found.verdict in ("fail", "warn"):
            self._looks[key] += _SECOND_LOOKS

    def _why_not(self, call: Call) -> str:
        if not judgement.fits(sum(each.numel() for each in call.tensors), self._budget):
            return "it is past the memory budget"
        try:
            return references.why_none(call)
        except Exception:
            # The operator is about to say what is wrong with its arguments.
            return "its arguments could not be read"

    def _judge(self, call: Call, results: list[Tensor | None]) -> Judgement:
        # A fault of the device must surface as the program's own exception.
        if call.on_gpu:
            torch.cuda.synchronize()
        if not all(each is None or _is_plain(each) for each in results):
            return Judgement("skip", "it returns sparse, nested or subclassed tensors")
        try:
            # Or a default device that the program has set would apply to the reference.
            with torch._C.DisableTorchFunction():
                return judgement.judge(call, results, self._budget, self._beat)
        except Exception as error:
            return Judgement("skip", f"judging it raised {blame.summary(error)[:200]}")

    def _pass_over(self, op: Any, why: str) -> None:
        if (op, why) not in self._looks:
            self._looks[op, why] = 1
            self._note(Entry(op.overloadpacket.__name__, verdict="skip", message=why))


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watcher = watcher

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first use imports the whole compiler.
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let torch.compile compile as it would without the mode."""
        return True

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (kind := _kind_of(func)) == "composite":
            # Under inference_mode, an operator comes before it has chosen its kernels.
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        return self._watcher.run(func, args, kwargs) if kind == "kernel" else func(*args, **kwargs)


@functools.cache
def _kind_of(op: Any) -> str:
    """Return "kernel" for an operator that computes values, "composite", or nothing."""
    if not isinstance(op, torch._ops.OpOverload) or op.namespace in ("prim", "profiler"):
        return ""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    explicit = (
        "CPU",
        "CUDA",
        "CompositeExplicitAutograd",
        "CompositeExplicitAutogradNonFunctional",
    )
    if torch._C._dispatch_has_kernel(op.name()) and has(_COMPOSITE) and not any(map(has, explicit)):
        return "composite"
    name = op.overloadpacket.__name__
    is_view = op.is_view or torch.Tag.inplace_view in op.tags or name.startswith("unsafe_")
    return "" if is_view or name.startswith(_NO_VALUES) or name.endswith("_like") else "kernel"


def _key(value: Any) -> Hashable:
    """Shapes, types, layouts and options, but no floats, which differ from step to step."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.get_device()
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if isinstance(value, dict):
        return tuple((name, _key(item)) for name, item in value.items())
    if isinstance(value, float):
        # Such as a dropout that is switched off.
        return value == 0
    return value if isinstance(value, int | str | torch.dtype) else None


def _is_plain(tensor: Tensor) -> bool:
    """Whether it holds its own values in the usual way."""
    odd = (
        tensor.is_nested
        or tensor.is_meta
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )
    return type(tensor) in _PLAIN and tensor.layout == torch.strided and not odd


def _is_finite(tensor: Tensor | None) -> bool:
    if tensor is None or not tensor.is_floating_point() or tensor.element_size() == 1:
        return True
    if not _is_plain(tensor) or tensor._is_zerotensor():
        return True
    # One pass, with no result but a number. Only a sum that overflows takes a second.
    return math.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


def _has_nan(tensor: Tensor | None) -> bool:
    return tensor is not None and not _is_finite(tensor) and bool(tensor.isnan().any())


def _is_spoilt(tensor: Tensor) -> bool:
    return not _is_finite(tensor) and judgement.is_spoilt(tensor)


def _entry(call: Call) -> Entry:
    dtype = type_name(judgement.lowest_type(call.floats) or call.tensors[0].dtype)
    return Entry(call.name, dtype, call=str(call)[:1000], line=_place())


def _of_error(entry: Entry, call: Call, error: Exception, has_inputs: bool) -> Entry | None:
    """Blame a kernel for an exception, unless the call may be the program's own mistake."""
    if blame.is_out_of_memory(error) or _OWN_MISTAKE.search(str(error)):
        return None
    if not GPU_ERROR.search(str(error)):
        # Widening would hide a mix of types or of devices.
        if (
            not has_inputs
            or len({each.dtype for each in call.tensors}) > 1
            or "device" in str(error)
        ):
            return None
        if blame.is_unimplemented(error):
            return None
        try:
            references.in_float64(call, [each.double() for each in call.tensors])
        except Exception:
            return None
    return entry._replace(verdict="fail", message=RAISED + blame.summary(error))


def _place() -> str:
    """Name the innermost line of the program's own files. A backward pass has its caller's."""
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    node = torch._C._current_autograd_node()
    during = f" (in {node.name()})" if node else ""
    for start in (sys._getframe(), main):
        for frame, number in traceback.walk_stack(start):
            file, package = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
            is_library = file.startswith(_LIBRARIES) or "-packages/" in file
            if not (is_library or package.startswith("apufleet_checks") or file.startswith("<")):
                return f"{file}:{number}: {linecache.getline(file, number).strip()[:200]}{during}"
    return during.strip()
