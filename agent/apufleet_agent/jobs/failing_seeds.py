"""The seeds whose drawn shapes have failed, which later jobs run again.

A luckier draw is no recovery, and nor is one pass of a fault that comes and goes. So a seed is
kept until its case passes on another stack than the one that it failed on.
"""

from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_PASS, CaseResult
from apufleet_agent.state_files import StateFile

FILE = "kept-draws.json"
# For one case. The first are kept, since later failures most likely have the same cause.
MAX_SEEDS = 4


class FailingSeeds:
    """The failing seeds of one runtime and kind of device, for the length of one step."""

    def __init__(self, state_file: StateFile, runtime: str, device: str, stack: str) -> None:
        """`stack` is the digest of the present fingerprint."""
        self._state_file = state_file
        self._prefix = f"{runtime} {device.partition(':')[0]} "
        self._stack = stack
        # By case id.
        self.seeds = {
            key.removeprefix(self._prefix): list(seeds)
            for key, seeds in state_file.read().items()
            if key.startswith(self._prefix)
        }

    def note(self, case: CaseResult, seed: int, as_configured: bool = True) -> None:
        """Keep or release seeds after a result, of which `seed` ran last.

        A pass under a job's own variables is no proof of the runtime.
        """
        if case.verdict == VERDICT_FAIL:
            with self._state_file.entry(self._prefix + case.id) as failed_on:
                if seed in failed_on or len(failed_on) < MAX_SEEDS:
                    failed_on[seed] = self._stack
        elif case.verdict == VERDICT_PASS and as_configured and case.id in self.seeds:
            with self._state_file.entry(self._prefix + case.id) as failed_on:
                for passed in self.seeds[case.id]:
                    if failed_on.get(passed, self._stack) != self._stack:
                        del failed_on[passed]
