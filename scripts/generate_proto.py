"""Regenerate the code under proto/apufleet/v1, or with --check fail if it is out of date."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PROTO = Path(__file__).resolve().parent.parent / "proto"
PACKAGE = Path("apufleet/v1")
GENERATED = ("*_pb2.py", "*_pb2.pyi", "*_pb2_grpc.py", "*_pb2_grpc.pyi", "*.binpb")


def protoc(*arguments: object) -> None:
    # protoc finds the mypy plugins on PATH.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *map(str, arguments)]
    subprocess.run(command, cwd=PROTO, env={**os.environ, "PATH": path}, check=True)


def generate(out: Path) -> None:
    sources = sorted(path.relative_to(PROTO) for path in (PROTO / PACKAGE).glob("*.proto"))
    services = [path for path in sources if "\nservice " in (PROTO / path).read_text()]
    (out / PACKAGE).mkdir(parents=True)
    protoc(f"--python_out={out}", f"--mypy_out=quiet:{out}", *sources)
    protoc(f"--grpc_python_out={out}", f"--mypy_grpc_out=quiet:{out}", *services)
    # Generated Python drops the comments. Reflection serves this copy, which keeps them.
    protoc(
        f"--descriptor_set_out={out / PACKAGE / 'descriptors.binpb'}",
        "--include_source_info",
        *sources,
    )


def generated_files(root: Path) -> dict[str, bytes]:
    return {
        path.name: path.read_bytes()
        for pattern in GENERATED
        for path in (root / PACKAGE).glob(pattern)
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    with tempfile.TemporaryDirectory() as scratch:
        generate(Path(scratch))
        fresh = generated_files(Path(scratch))
    present = generated_files(PROTO)
    stale = sorted(name for name in fresh | present if fresh.get(name) != present.get(name))
    if check and stale:
        print(f"out of date: {', '.join(stale)}; run `make generate`", file=sys.stderr)
        return 1
    for name in stale:
        if name in fresh:
            (PROTO / PACKAGE / name).write_bytes(fresh[name])
        else:
            (PROTO / PACKAGE / name).unlink()
    return 0


if __name__ == "__main__":
    sys.exit(main())
