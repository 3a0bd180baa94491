"""The worker's line to the agent: commands in and events out, one JSON object a line."""

import json
import os
import sys
import time
from typing import Any

# Sets events apart from whatever a wrapper script or a container's entry point prints.
MARKER = b"@apufleet "
# Of a longer line, the agent reads only this much.
MAX_LINE = 1 << 20
# The shortest stall limit is half a second.
_BEAT_SECONDS = 0.1


class Channel:
    def __init__(self) -> None:
        """Take over stdin and stdout, so that no library can read or print into the protocol."""
        sys.stdout.flush()
        self._commands = os.fdopen(os.dup(0), "rb")
        self._events = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        self._last_sent = 0.0

    def send(self, event: str, **fields: Any) -> None:
        line = json.dumps({"event": event, **fields}).encode()
        for shorten in (_without_samples, _verdict_only):
            if event == "result" and len(MARKER) + len(line) > MAX_LINE:
                fields["result"] = shorten(fields["result"])
                line = json.dumps({"event": event, **fields}).encode()
        self._events.write(b"\n" + MARKER + line + b"\n")
        self._events.flush()
        self._last_sent = time.monotonic()

    def beat(self) -> None:
        """Show progress. Cheap enough to call in a loop."""
        if time.monotonic() - self._last_sent >= _BEAT_SECONDS:
            self.send("beat")

    def receive(self) -> dict[str, Any]:
        line = self._commands.readline()
        if not line.endswith(b"\n"):
            os._exit(1)
        command: dict[str, Any] = json.loads(line)
        return command


def _without_samples(result: dict[str, Any]) -> dict[str, Any]:
    measurements = [{**each, "samples": []} for each in result.get("measurements", ())]
    details = {**result["details"], "left_out": "the samples, since the result was over 1 MiB"}
    return {**result, "measurements": measurements, "details": details}


def _verdict_only(result: dict[str, Any]) -> dict[str, Any]:
    details = {"left_out": "details and measurements, since the result was over 1 MiB"}
    kept = {
        key: result["details"][key] for key in ("traceback", "kept_seed") & result["details"].keys()
    }
    return {**result, "measurements": [], "definition": "", "details": details | kept}
