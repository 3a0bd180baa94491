"""Interpreters whose torch has a planted fault, under the unmodified worker and checks."""

import shlex
import sys
import textwrap

_SITECUSTOMIZE = '''
import ctypes, importlib.util, os, signal, sys, time

HERE = os.path.dirname(__file__)

def segfault():
    ctypes.string_at(0)

def mark():
    """Tell the test that the worker has got here."""
    with open(f"{HERE}/reached.new", "w") as file:
        file.write(str(os.getpid()))
    os.rename(f"{HERE}/reached.new", f"{HERE}/reached")

def hang():
    """As a hung kernel does: deaf to signals, and holding the interpreter's lock."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    mark()
    ctypes.PyDLL(None).sleep(150)

def wait_for_gate():
    mark()
    deadline = time.monotonic() + 150
    while not os.path.exists(f"{HERE}/gate") and time.monotonic() < deadline:
        time.sleep(0.01)

def before(name, action, when=lambda *args: True):
    """Run `action` ahead of torch.<name>."""
    import torch
    real = getattr(torch, name)
    def wrapped(*args, **kwargs):
        if when(*args):
            action()
        return real(*args, **kwargs)
    setattr(torch, name, wrapped)

def plant(torch):
%s

class AfterTorch:
    def find_spec(self, name, *_):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), plant(module))
        return spec

sys.meta_path.insert(0, AfterTorch())
'''
# A fault, with a place for one statement on `args` and `out`.
AFTER_MM = """
from torch.utils._python_dispatch import TorchDispatchMode

class Fault(TorchDispatchMode):
    _should_skip_dynamo = classmethod(lambda _: False)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ == "mm" and out.dtype != torch.float64:
            %s
        return out

Fault().__enter__()
"""


class PlantedPython:
    def __init__(self, directory, fault="pass", shell=""):
        """`fault` runs once torch is imported, and `shell` before the interpreter starts."""
        self.directory = directory
        self.path = directory / "python"
        directory.mkdir(parents=True)
        body = textwrap.indent(textwrap.dedent(fault), "    ")
        (directory / "sitecustomize.py").write_text(_SITECUSTOMIZE % body)
        self.path.write_text(
            f"#!/bin/sh\n{shell}\n"
            f'PYTHONPATH={shlex.quote(str(directory))} exec {shlex.quote(sys.executable)} "$@"\n'
        )
        self.path.chmod(0o755)

    def __str__(self):
        return str(self.path)

    def reached(self):
        """The pid of the worker that last got to hang() or wait_for_gate(), if any."""
        path = self.directory / "reached"
        return int(path.read_text()) if path.exists() else None

    def open_gate(self):
        (self.directory / "gate").touch()
