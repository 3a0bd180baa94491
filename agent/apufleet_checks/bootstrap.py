"""The program that the agent passes to `python -c`: it loads the worker's code from stdin.

Its syntax suits any Python 3, so that an old interpreter is refused in plain words.
"""

import sys

if __name__ == "__main__":
    if sys.version_info[:2] < (3, 10):  # noqa: UP036
        sys.exit("apufleet needs Python 3.10 or later, and this is " + sys.version.split()[0])
    # With -c, files in the current directory could shadow the modules imported below.
    sys.path[:] = [entry for entry in sys.path if entry]

    import importlib.util
    import json
    import linecache

    greeting = json.loads(sys.stdin.buffer.readline())

    class Received:
        """Finds and loads the modules that came with the greeting."""

        def find_spec(self, name: str, *_: object) -> object:
            if name not in greeting["modules"]:
                return None
            package = any(other.startswith(name + ".") for other in greeting["modules"])
            return importlib.util.spec_from_loader(name, self, is_package=package)  # type: ignore[arg-type]

        def create_module(self, spec: object) -> None:
            return None

        def exec_module(self, module: object) -> None:
            name = vars(module)["__name__"]
            source, path = greeting["modules"][name], name.replace(".", "/") + ".py"
            # So that tracebacks show their lines.
            linecache.cache[path] = (len(source), None, source.splitlines(True), path)
            exec(compile(source, path, "exec"), vars(module))

    sys.meta_path.insert(0, Received())  # type: ignore[arg-type]
    importlib.import_module("apufleet_checks.worker").main(greeting)
