"""Backing up, restoring and moving, and databases of other releases."""

import shutil
import sqlite3
import stat
from contextlib import closing

import pytest
from click.testing import CliRunner
from sqlalchemy import inspect, text

from apufleet_collector.db import migrations, urls
from apufleet_collector.db.database import Database, opened
from apufleet_collector.main import main
from apufleet_collector.maintenance import copying
from tests.support import histories
from tests.support.histories import counts, facts
from tests.support.scripted_agent import case
from tests.unit.collector.conftest import Store


@pytest.fixture(autouse=True)
def no_signal_handlers(monkeypatch):
    monkeypatch.setattr("apufleet_collector.commands.backup._tidy_up_on_sigterm", lambda: None)


def command(*words, status=0):
    done = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


def files(directory):
    """SQLite's -shm is only an index of the log, which any reader may rebuild."""
    found = (path for path in directory.iterdir() if not path.name.endswith(("-shm", ".lock")))
    return {path.name: path.read_bytes() for path in found}


@pytest.fixture
def stopped(tmp_path):
    """The state directory of a collector that has run one job."""
    with opened(urls.sqlite(tmp_path / "state/collector.db")) as database:
        store = Store(database)
        host_epoch = store.connect()
        store.submit()
        store.run(host_epoch, case("probe/a"))
    return tmp_path / "state"


def test_a_backup_of_a_database_in_use_restores_to_either_engine(
    store, database_url, postgres, tmp_path
):
    histories.fill(store)
    with store.database.writing() as db:
        db.execute(text("DELETE FROM changes"))
    backup, expected, rows = tmp_path / "fleet.backup", facts(store), counts(store.database)
    with store.database.writing() as db:
        db.execute(text("DELETE FROM kernel_events"))
        command("backup", backup, "--db", database_url)
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600

    for url in (f"sqlite:///{tmp_path}/new/collector.db", postgres.new_database()):
        command("restore", backup, "--db", url)
        with opened(urls.parse(url)) as database:
            restored = Store(database)
            assert (facts(restored), counts(database)) == (expected, rows)
            assert restored.run(restored.connect("halo"), case("probe/a")).tally.passed == 1
            restored.submit("halo")
            with database.writing() as db:
                values = "'2030-01-01', '', '', '', ''"
                columns = "made_at, actor, token_id, method, request"
                added = text(f"INSERT INTO changes ({columns}) VALUES ({values}) RETURNING id")
                assert db.scalar(added) == 2, "the key of a deleted row was given out again"
        refusal = command("restore", backup, "--db", url, status=2)
        assert "already exists" in refusal or "not empty" in refusal
    assert [path.name for path in tmp_path.glob("*backup*")] == [backup.name]


def test_a_backup_never_overwrites_by_accident_or_appears_in_part(stopped, tmp_path, monkeypatch):
    (backup := tmp_path / "out/fleet.backup").parent.mkdir()
    backup.write_text("older")
    assert "--overwrite" in command("backup", backup, "--state-dir", stopped, status=2)
    for own in ("collector.db", "collector.db-wal"):
        command("backup", stopped / own, "--state-dir", stopped, "--overwrite", status=2)
    assert "cannot write" in command("backup", tmp_path / "no/b", "--state-dir", stopped, status=3)
    assert "no database" in command("backup", tmp_path / "b", "--state-dir", tmp_path, status=2)
    assert "not a database" in command("restore", backup, "--state-dir", tmp_path / "n", status=3)

    def fill_the_disk(_, fresh):
        fresh.write_text("half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("apufleet_collector.db.sqlite_files.snapshot", fill_the_disk)
        refusal = command("backup", backup, "--state-dir", stopped, "--overwrite", status=3)
    assert "No space" in refusal
    assert files(backup.parent) == {backup.name: b"older"}
    command("backup", backup, "--state-dir", stopped, "--overwrite")
    assert backup.read_bytes().startswith(b"SQLite")


def test_a_move_that_does_not_verify_leaves_the_target_empty(stopped, postgres, monkeypatch):
    url, real = postgres.new_database(), copying.insert

    def damaging(table):
        return real(table).values(reason=text("'damaged'")) if table.name == "jobs" else real(table)

    with monkeypatch.context() as patch:
        patch.setattr(copying, "insert", damaging)
        assert "jobs differs" in command("move", "--state-dir", stopped, "--to", url, status=3)
    assert "verified" in command("move", "--state-dir", stopped, "--to", url)
    assert "not empty" in command("move", "--state-dir", stopped, "--to", url, status=2)


@pytest.mark.parametrize("killed", [False, True])
def test_a_newer_file_is_refused_and_not_a_byte_changes(stopped, tmp_path, postgres, killed):
    with closing(sqlite3.connect(stopped / "collector.db", isolation_level=None)) as newer:
        newer.execute("UPDATE apufleet_schema SET version_num = '9999'")
        # As a killed collector leaves it, with the change only in the log.
        state = shutil.copytree(stopped, tmp_path / "killed") if killed else stopped
    before, url = files(state), postgres.new_database()
    assert ("collector.db-wal" in before) == killed
    with (
        pytest.raises(Exception, match="release newer"),
        opened(urls.sqlite(state / "collector.db")),
    ):
        pass
    for words in (
        ["admin-token", "--state-dir", state],
        ["backup", state / "backup", "--state-dir", state],
        ["move", "--state-dir", state, "--to", url],
        ["restore", state / "collector.db", "--db", url],
    ):
        assert "'9999', from a release newer" in command(*words, status=3)
        assert files(state) == before
    with closing(Database(urls.parse(url))) as target, target.reading() as db:
        assert not inspect(db).get_table_names()


def test_a_newer_postgresql_is_neither_source_nor_target(stopped, postgres, tmp_path):
    with opened(urls.parse(url := postgres.new_database())) as database:
        with database.writing() as db:
            db.execute(text("UPDATE apufleet_schema SET version_num = '9999'"))
        for words in (["backup", tmp_path / "b", "--db", url], ["move", "--to", url]):
            assert "release newer" in command(*words, "--state-dir", stopped, status=3)
        assert not any(counts(database).values())
    assert not (tmp_path / "b").exists()


def test_a_later_release_never_migrates_under_a_collector(stopped, postgres, tmp_path, monkeypatch):
    scripts = shutil.copytree(migrations._SCRIPTS, tmp_path / "migrations")
    (scripts / "versions/next.py").write_text(
        f"from alembic import op\nrevision, down_revision = 'next', '{migrations.head()}'\n"
        "def upgrade():\n    op.execute(\"UPDATE jobs SET reason = 'migrated'\")\n"
    )
    monkeypatch.setattr(migrations, "_SCRIPTS", scripts)
    before, url = files(stopped), postgres.new_database()
    assert "older release" in command("admin-token", "--state-dir", stopped, status=3)
    command("backup", tmp_path / "before-the-upgrade", "--state-dir", stopped)
    command("restore", tmp_path / "before-the-upgrade", "--db", url)
    assert files(stopped) == before
    with opened(urls.parse(url)) as database:
        assert [job.reason for job in Store(database).jobs()] == ["migrated"]
