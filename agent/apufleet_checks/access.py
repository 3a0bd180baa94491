"""Whether this process may use a path, and if not, what stands in the way.

Nothing is opened: merely opening /dev/kfd makes a process a client of the GPU.
"""

import errno
import grp
import os
import pwd
import stat
from pathlib import Path

# The kernel's own limit, MAXSYMLINKS.
_MAX_LINKS = 40


def obstacle(path: str, mode: int) -> str:
    """Name the first directory or file that denies `mode` (as for os.access), or nothing."""
    reached, ahead, links = Path("/"), list(Path(path).absolute().parts[1:]), 0
    try:
        while ahead:
            if reached.is_dir() and not _allowed(reached, os.X_OK):
                return f"{path} is behind the directory {_denial(reached, os.X_OK)}"
            step = Path(os.path.normpath(reached / ahead.pop(0)))
            if stat.S_ISLNK(step.lstat().st_mode) and (links := links + 1) <= _MAX_LINKS:
                ahead[:0] = Path(os.readlink(step)).parts
            else:
                reached = step
        return "" if _allowed(reached, mode) else _denial(reached, mode)
    except FileNotFoundError:
        return f"{path} does not exist"
    except OSError as error:
        return f"{path}: {error.strerror}"


def denied_kfd_nodes(root: str) -> list[str]:
    """KFD answers EPERM, to root too, where the reader's device cgroup denies the render node."""
    denied = []
    for path in sorted(Path(root, "sys/class/kfd/kfd/topology/nodes").glob("*/properties")):
        try:
            path.read_bytes()
        except OSError as error:
            if error.errno == errno.EPERM:
                denied.append(str(path))
    return denied


def gpu_access(root: str, render_nodes: list[str]) -> dict[str, object]:
    mode = os.R_OK | os.W_OK
    return {
        "kfd": obstacle(os.path.join(root, "dev/kfd"), mode),
        "render": {
            name: obstacle(os.path.join(root, "dev/dri", name), mode) for name in render_nodes
        },
        "denied_nodes": denied_kfd_nodes(root),
    }


def _allowed(path: Path, mode: int) -> bool:
    return os.access(path, mode, effective_ids=True)


def _denial(path: Path, mode: int) -> str:
    found = path.stat()
    groups = sorted({os.getegid(), *os.getgroups()})
    shift = 6 if found.st_uid == os.geteuid() else 3 if found.st_gid in groups else 0
    described = (
        f"{path} (mode {stat.S_IMODE(found.st_mode):04o}, owner {_user(found.st_uid)}, "
        f"group {_group(found.st_gid)}), closed to user {_user(os.geteuid())} "
        f"with groups {', '.join(map(_group, groups))}"
    )
    if found.st_mode >> shift & mode == mode:
        described += " by something other than its mode: a device cgroup, ACL, mount or SELinux"
    return described


def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _group(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)
