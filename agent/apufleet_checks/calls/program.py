"""Runs a user's program as Python would, under a Watcher. Importing this imports no torch."""

import atexit
import faulthandler
import importlib.util
import io
import json
import os
import runpy
import signal
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from apufleet_checks import inventory
from apufleet_checks.calls import outcomes
from apufleet_checks.calls.outcomes import Entry
from apufleet_checks.repro import VARIABLES

_REPLACED: list[types.ModuleType] = []


def run(command: Sequence[str], note: Callable[[Entry], None]) -> None:
    """Run a script and its arguments, or "-m", a module and its arguments."""
    # The worker's importer lives in its globals.
    _REPLACED.append(sys.modules["__main__"])
    try:
        if command[0] == "-m":
            sys.argv = list(command[1:])
            sys.path.insert(0, os.getcwd())
            sys.modules["__main__"] = types.ModuleType("__main__")
            # As `python -m` itself does it.
            runpy._run_module_as_main(command[1])  # type: ignore[attr-defined]
        else:
            sys.argv = list(command)
            sys.path.insert(0, os.path.dirname(os.path.realpath(command[0])))
            # Not runpy.run_path, which takes the module away while threads may still need it.
            module = sys.modules["__main__"] = types.ModuleType("__main__")
            module.__file__ = path = os.path.abspath(command[0])
            with io.open_code(path) as file:
                code = compile(file.read(), path, "exec", dont_inherit=True)
            exec(code, vars(module))
    except Exception as error:
        if entry := vars(error).get("apufleet_entry"):
            note(entry)
        raise


def note_unseen(note: Callable[[Entry], None]) -> None:
    """Say what ran where no operator could be seen. Call it when the program has ended."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    if dynamo and dynamo.counters["stats"]["unique_graphs"]:
        note(Entry("compiled", verdict="skip", message="torch.compile's kernels are its own"))


def main(settings: dict[str, Any]) -> None:
    """The process of `apufleet-agent verify`. It leaves a JSON line for each entry in a file."""
    log = os.open(settings["log"], os.O_WRONLY | os.O_APPEND)

    def note(entry: Entry | dict[str, str]) -> None:
        os.write(log, json.dumps(entry).encode() + b"\n")

    def watch() -> None:
        import torch

        from apufleet_checks.calls.watching import Watcher
        from apufleet_checks.repro.catching import Catcher

        # Only now, since the program may have set variables that matter.
        note(inventory.components())
        catcher = Catcher(Path(settings["caught"])) if settings["caught"] else None
        device = torch.device(settings["device_type"])
        Watcher(device, settings["budget"], note, catcher=catcher).start()

    faulthandler.enable(all_threads=False)
    atexit.register(note_unseen, note)
    _after_import("torch", watch)
    run(settings["command"], note)


def make_script(settings: dict[str, Any]) -> None:
    """The process that follows `main` for --repro. It leaves what it has made in the same file."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if (variables := Path(settings["caught"], VARIABLES)).exists():
        os.environ.update(json.loads(variables.read_text()))
    from apufleet_checks.repro.making import LONGEST_PATIENCE, Maker
    from apufleet_checks.repro.probes import CRASHES, RAISES, WRONG, Outcome

    message = settings["message"].partition("\n")[0]
    ending = Outcome(CRASHES if message.startswith(outcomes.CRASHED) else WRONG)
    if message.startswith(outcomes.RAISED):
        ending = Outcome(RAISES, message.removeprefix(outcomes.RAISED))
    maker = Maker(Path(settings["caught"]), LONGEST_PATIENCE, lambda: None)
    if made := maker.make(ending, Path(settings["directory"]), settings["seconds"]):
        Path(settings["log"]).write_text(json.dumps(made._asdict()))


def _after_import(name: str, action: Callable[[], None]) -> None:
    """Wait for the program's own import, before which it may set variables that torch reads."""
    if name in sys.modules:
        return action()

    class Finder:
        def find_spec(self, wanted: str, *_: object) -> Any:
            if wanted != name:
                return None
            sys.meta_path.remove(self)
            try:
                spec: Any = importlib.util.find_spec(name)
            finally:
                # The program may only be asking whether it is there.
                sys.meta_path.insert(0, self)
            if spec:
                load = spec.loader.exec_module

                def load_and_act(module: object) -> None:
                    load(module)
                    action()

                spec.loader.exec_module = load_and_act
            return spec

    return sys.meta_path.insert(0, Finder())
