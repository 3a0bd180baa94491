import os
import stat

import pytest

from apufleet.state_dirs import write_atomically


@pytest.mark.parametrize(("mode", "expected"), [(None, 0o640), (0o644, 0o644), (0o600, 0o600)])
def test_a_file_is_replaced_with_the_given_mode_or_the_umasks(tmp_path, mode, expected):
    (path := tmp_path / "file").write_bytes(b"old")
    umask = os.umask(0o027)
    try:
        write_atomically(path, b"new", mode=mode)
    finally:
        os.umask(umask)
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", expected)
    assert list(tmp_path.iterdir()) == [path]
