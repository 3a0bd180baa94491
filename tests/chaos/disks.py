"""A daemon's disk, which can fail: a small tmpfs, or else a limit on the size of its files."""

import contextlib
import os
import resource
import subprocess
import sys

_PRIVATE = "CHAOS_HAS_MOUNT_NAMESPACE"


def enter_mount_namespace():
    """Start this program again in a mount namespace of its own, if the machine allows one."""
    if _PRIVATE in os.environ:
        return
    unshare = ["unshare", "--mount", *(["--map-current-user", "--keep-caps"] * bool(os.geteuid()))]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        trial = [*unshare, "mount", "-t", "tmpfs", "trial", "/tmp"]
        subprocess.run(trial, check=True, capture_output=True)
        os.execvpe("unshare", [*unshare, *sys.orig_argv], {**os.environ, _PRIVATE: "1"})


def method():
    return "tmpfs" if os.environ.get(_PRIVATE) else "RLIMIT_FSIZE"


class Disk:
    def __init__(self, directory, mebibytes):
        self._directory = directory
        self._limited = None
        directory.mkdir(parents=True, exist_ok=True)
        if method() == "tmpfs":
            options = f"size={mebibytes}m,mode=700"
            subprocess.run(["mount", "-t", "tmpfs", "-o", options, "chaos", directory], check=True)

    def fill(self, pid):
        """`pid` is the process that writes there."""
        if method() != "tmpfs":
            self._limit(pid, 0)
            return
        with open(self._directory / "filler", "wb", buffering=0) as file:
            for size in (1 << 20, 4096):
                with contextlib.suppress(OSError):
                    while True:
                        os.posix_fallocate(file.fileno(), file.seek(0, os.SEEK_END), size)

    def free(self):
        (self._directory / "filler").unlink(missing_ok=True)
        if self._limited:
            self._limit(self._limited, resource.RLIM_INFINITY)
        self._limited = None

    @contextlib.contextmanager
    def read_only(self, pid):
        """For files that are opened from now on. Without a tmpfs, as `no_writes`."""
        if method() != "tmpfs":
            with self.no_writes(pid):
                yield
            return
        subprocess.run(["mount", "-o", "bind,ro", self._directory, self._directory], check=True)
        try:
            yield
        finally:
            self.remove()

    @contextlib.contextmanager
    def no_writes(self, pid):
        """Every write of that process fails, even to a file that it has open."""
        self._limit(pid, 0)
        try:
            yield
        finally:
            self.free()

    def remove(self):
        if method() == "tmpfs":
            subprocess.run(["umount", "--lazy", self._directory], check=True)

    def _limit(self, pid, size):
        self._limited = pid
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
