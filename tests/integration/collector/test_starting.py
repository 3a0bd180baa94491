"""What `apufleet-collector serve` says when it cannot start."""

import resource
import socket
import sqlite3
import subprocess
import sys

import pytest

from tests.support.fleet import run

FREE_PORTS = ("--listen", "127.0.0.1:0", "--http", "127.0.0.1:0")


def refused(done, status, cause):
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    [line] = done.stderr.splitlines()
    assert cause in line
    assert "hunter2" not in line


@pytest.fixture
def serve(tmp_path):
    common = ("serve", *FREE_PORTS, "--state-dir", tmp_path)
    return lambda *arguments: run("apufleet-collector", *common, *arguments, timeout=60)


def test_plain_text_is_only_for_loopback(serve):
    for option in ("--listen", "--http"):
        refused(serve("--insecure", option, ":0"), 2, "loopback")


def test_a_second_collector_shares_neither_ports_nor_file(fleet, serve, tmp_path):
    first = fleet.collector()
    refused(serve("--insecure", "--listen", first.address), 3, "already in use")
    refused(serve("--insecure", "--http", first.http), 3, "already in use")
    (tmp_path / "link.db").symlink_to(first.state_dir / "collector.db")
    refused(serve("--insecure", "--db", f"sqlite:///{tmp_path}/link.db"), 3, "another collector")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("hunter2", "--db takes"),
        ("mysql://me:hunter2@127.0.0.1/x", "--db takes"),
        ("postgresql://me:hunter2/x", "--db takes"),
        ("postgresql://me:a@hunter2@127.0.0.1/x", "%40"),
        ("sqlite://", "needs a file"),
    ],
)
def test_a_bad_url_is_not_repeated(serve, url, cause):
    refused(serve("--insecure", "--db", url), 2, cause)


def test_an_unreachable_database_is_named_without_its_password(serve):
    pytest.importorskip("psycopg")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{closed.getsockname()[1]}/fleet"
        done = serve("--insecure", "--db", f"postgres://me:hunter2@{place}?password=hunter2")
    refused(done, 3, f"postgresql://me@{place}: ")
    assert "refused" in done.stderr


def test_a_file_that_cannot_be_used_is_left_as_it_was(serve, tmp_path):
    path = tmp_path / "collector.db"
    for script, cause in [
        (None, "not a database"),
        ("CREATE TABLE jobs (x)", "already exists"),
        ("CREATE TABLE apufleet_schema AS SELECT '9999' AS version_num", "newer"),
    ]:
        path.write_text("" if script else "notes\n" * 100)
        if script:
            other = sqlite3.connect(path)
            other.executescript(script)
            other.close()
        before = path.read_bytes()
        refused(serve("--insecure"), 3, cause)
        assert path.read_bytes() == before
    refused(serve("--insecure", "--db", f"sqlite:///{path}/inside.db"), 3, "cannot use")


def test_a_missing_extra_is_named(tmp_path):
    def without(modules, *arguments):
        code = (
            f"import runpy, sys; sys.modules.update(dict.fromkeys({modules}));"
            "runpy.run_module('apufleet_collector', run_name='__main__')"
        )
        command = [sys.executable, "-c", code, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    extra = ["alembic", "grpc_health", "grpc_reflection", "sqlalchemy"]
    serve = ("serve", "--insecure", *FREE_PORTS, "--state-dir", tmp_path)
    assert "--state-dir" in without(extra, "serve", "--help").stdout
    assert without(extra, "--version").stdout.startswith("apufleet-collector ")
    refused(without(extra, *serve), 3, "apufleet[collector]")
    refused(without(["psycopg"], *serve, "--db", "postgres://127.0.0.1/x"), 3, "apufleet[postgres]")


def test_a_low_soft_limit_on_open_files_does_not_cap_the_fleet(fleet, monkeypatch):
    monkeypatch.setattr("tests.support.fleet.FORK", False)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
    try:
        collector = fleet.collector()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert resource.prlimit(collector.process.pid, resource.RLIMIT_NOFILE) == (hard, hard)
