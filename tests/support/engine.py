"""A stand-in for Docker's command line. Run as `engine.py STATE_DIR COMMAND...`.

As with the real one, a container is not its client's child: it lives in a session of its own
under a detached monitor, gets none of the client's environment, and outlives the client. With
--keep-stdin its stdin does not even close, so that only the engine can stop it.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path


class Engine:
    """The test's side."""

    def __init__(self, directory):
        self.directory = directory
        self.path = directory / "engine"
        for name in ("containers", "images", "registry"):
            (directory / name).mkdir(parents=True)
        self.path.write_text(
            f'#!/bin/sh\nexec "{sys.executable}" "{__file__}" "{directory}" "$@"\n'
        )
        self.path.chmod(0o755)

    def add_image(self, name, image_id, where="images", **env):
        (self.directory / where / name).write_text(json.dumps({"id": image_id, "env": env}))

    def containers(self):
        return sorted(path.name for path in (self.directory / "containers").iterdir())

    def close(self):
        subprocess.run([self.path, "rm", "-f", *self.containers()], capture_output=True)


def run(state, arguments):
    parser = argparse.ArgumentParser()
    for flag in ("--rm", "-i", "--keep-stdin"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--name", required=True)
    for flag in ("--label", "-v", "-e", "--device", "--entrypoint", "--network"):
        parser.add_argument(flag, action="append", default=[])
    parser.add_argument("image")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args(arguments)
    for device in options.device:
        if not os.path.exists(device):
            hint = "Run 'docker run --help' for more information"
            print(f"docker: no such device {device}\n\n{hint}", file=sys.stderr)
            return 125
    env = json.loads((state / "images" / options.image).read_text())["env"]
    env |= dict(pair.split("=", 1) for pair in options.e)
    mounts = [mount.split(":")[:2] for mount in options.v]
    record = state / "containers" / options.name
    stdin, feed = os.pipe()
    status, report = os.pipe()
    if child := os.fork():
        os.waitpid(child, 0)
        for descriptor in (stdin, report):
            os.close(descriptor)
        if not os.fork():
            while data := os.read(0, 1 << 20):
                # With no mount namespace, a volume is had by naming its source instead.
                for source, target in mounts:
                    data = data.replace(target.encode(), source.encode())
                os.write(feed, data)
            os._exit(0)
        os.close(feed)
        code = int(os.read(status, 16) or 125)
        os.close(1)
        return code
    os.setsid()
    if os.fork():
        os._exit(0)
    if not options.keep_stdin:
        os.close(feed)
    process = subprocess.Popen(options.command, stdin=stdin, env=env, start_new_session=True)
    record.write_text(json.dumps({"pid": process.pid, "labels": options.label}))
    code = process.wait()
    record.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        os.write(report, str(code if code >= 0 else 128 - code).encode())
    os._exit(0)


def main(state, command, *arguments):
    containers = {}
    for path in (state / "containers").iterdir():
        with contextlib.suppress(OSError, ValueError):
            containers[path.name] = json.loads(path.read_text())
    match command:
        case "run":
            return run(state, arguments)
        case "image" if (image := state / "images" / arguments[-1]).exists():
            print(json.loads(image.read_text())["id"])
        case "pull" if (image := state / "registry" / arguments[-1]).exists():
            image.rename(state / "images" / image.name)
        case "image" | "pull":
            sys.exit(f"Error: No such image: {arguments[-1]}")
        case "ps":
            label = arguments[-1].removeprefix("label=")
            print(*(name for name, found in containers.items() if label in found["labels"]))
        case "kill" | "rm":
            for name in containers.keys() & set(arguments):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(containers[name]["pid"], signal.SIGKILL)
                deadline = time.monotonic() + 10
                while (state / "containers" / name).exists() and time.monotonic() < deadline:
                    time.sleep(0.01)
        case _:
            sys.exit(f"unknown command {command}")
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:]))
