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


def test_what_a_killed_writer_left_is_removed_but_not_what_another_is_writing(tmp_path):
    for name in (".old.new", ".busy.new"):
        (tmp_path / name).touch()
    os.utime(tmp_path / ".old.new", (0, 0))
    write_atomically(tmp_path / "file", b"new")
    assert sorted(os.listdir(tmp_path)) == [".busy.new", "file"]
