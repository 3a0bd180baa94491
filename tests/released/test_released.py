"""What each release stored, opened by this version.

If the schema changes before a version is out, `make release-samples ARGS=--overwrite`.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import click
import pytest
import sqlalchemy as sql

from apufleet.options import config_file
from apufleet.policy.health import name_of
from apufleet.tokens import Secret
from apufleet.v1 import job_pb2, result_pb2
from apufleet.v1.check_pb2 import Catalogue
from apufleet_agent.config.runtimes import Flags, load_runtimes
from apufleet_agent.config.site_checks import load_site_checks
from apufleet_agent.daemon import renames
from apufleet_agent.health import run_record, state
from apufleet_agent.holds import files
from apufleet_agent.idleness.thresholds import load_thresholds
from apufleet_agent.jobs import failing_seeds, gtt_leaks, kept_runs
from apufleet_agent.main import main as agent
from apufleet_agent.reports import kernel_events
from apufleet_agent.reports.spool import Spool
from apufleet_agent.service_probes.config import load_probes
from apufleet_agent.state_files import StateFile
from apufleet_agent.telemetry.kernel_log import KernelLog
from apufleet_cli.main import main as cli
from apufleet_cli.schedules.file import ScheduleFile
from apufleet_cli.up import settings
from apufleet_collector.db import migrations, urls
from apufleet_collector.db.database import Database, opened
from apufleet_collector.findings import first_release
from apufleet_collector.main import main as collector
from apufleet_collector.views.health import of_hosts
from tests.support import histories
from tests.support.scripted_agent import case, timing
from tests.unit.collector.conftest import Store

SAMPLES = sorted(image.parent for image in Path(__file__).parent.glob("*/api.binpb"))
each_release = pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)


def test_there_is_a_sample():
    assert SAMPLES


def load(sample, path):
    with closing(sqlite3.connect(path)) as file:
        file.execute("PRAGMA synchronous = OFF")
        file.executescript((sample / "database.sql").read_text(encoding="utf-8"))


def load_into_postgresql(path, url):
    """As that release would have left it: by its migrations, and not by today's models."""
    with (
        closing(Database(urls.sqlite(path))) as file,
        closing(Database(url)) as server,
        file.reading() as source,
        server.writing() as target,
    ):
        migrations.upgrade(target, server.name, migrations.revision(source, file.name))
        old, new = sql.MetaData(), sql.MetaData()
        old.reflect(source)
        new.reflect(target)
        for table in new.sorted_tables:
            if table.name == migrations.VERSION_TABLE:
                continue
            for column in table.c:
                if isinstance(column.type, sql.JSON):
                    column.type.none_as_null = True
            rows = source.execute(sql.select(old.tables[table.name])).mappings().all()
            if rows:
                target.execute(sql.insert(table), [_in_utc(row) for row in rows])
            if "id" in table.c:
                sequence = sql.func.pg_get_serial_sequence(table.name, "id")
                target.execute(sql.select(sql.func.setval(sequence, sql.func.max(table.c.id))))


def _in_utc(row):
    return {k: v.replace(tzinfo=UTC) if isinstance(v, datetime) else v for k, v in row.items()}


def migrated(database):
    """As a collector finds it once it serves."""
    store = Store(database)
    store.wait(3600)
    with database.reading() as db:
        pending = first_release.pending(db)
    for host_id in pending:
        store.write(first_release.complete_host, host_id)
    return store


def healths(store):
    return {
        name: [name_of(health), *dict.fromkeys(each.kind for each in reasons)]
        for name, (health, reasons) in store.read(of_hosts).items()
    }


@pytest.mark.parametrize(
    ("change", "host", "health"),
    [
        ("", "halo", ["degraded", "slow"]),
        ("", "other", ["failing", "own_failure"]),
        ("", "newcomer", ["untested", "untested"]),
        # Retention has taken the results.
        ("DELETE FROM case_results", "halo", ["untested", "untested"]),
        ("DELETE FROM case_results", "other", ["failing", "own_failure"]),
        # As that release left a failure that was skipped the next time.
        (
            "UPDATE standings SET verdict = 'pass', scorecard = x'78da6b000000810081' "
            "WHERE verdict = 'fail'",
            "other",
            ["failing", "own_failure"],
        ),
    ],
)
def test_the_first_releases_verdicts_become_no_pass_that_they_were_not(
    tmp_path, change, host, health
):
    load(SAMPLES[0], path := tmp_path / "test.db")
    with closing(sqlite3.connect(path)) as file:
        # The sample's "halo" ran its last jobs on another stack than it had described.
        file.executescript(f"UPDATE runtimes SET fingerprint_id = 2 WHERE host_id = 1; {change}")
    with opened(urls.sqlite(path)) as database:
        assert healths(migrated(database))[host][:2] == health


@each_release
def test_its_database_is_read_whole_and_goes_on_working(sample, database_url, tmp_path):
    url = urls.parse(database_url)
    load(sample, tmp_path / "test.db")
    if url.drivername != "sqlite":
        load_into_postgresql(tmp_path / "test.db", url)
    with opened(url) as database:
        store = migrated(database)
        assert healths(store)["other"][0] == "failing"
        then = json.loads((sample / "database.json").read_text())
        now = histories.facts(store)
        assert {name: now[name] for name in then} == then

        # The stored baseline and scorecard still know what is usual.
        halo = store.connect("halo")
        store.run(halo, case("probe/kernel", "fail"))
        for _ in range(4):
            store.submit("halo")
            store.run(halo, timing(histories.GEMM, 30e12))
        [failure, regression] = [f for f in histories.facts(store)["findings"] if f[1] == "halo"]
        [before] = [f for f in then["findings"] if f[1] == "halo"]
        assert regression[0] == before[0] != failure[0]
        assert regression[3] != before[3]


def test_rebuilding_the_jobs_keeps_their_rows_results_and_numbering(tmp_path):
    load(SAMPLES[0], path := tmp_path / "test.db")
    counts = "SELECT (SELECT count(*) FROM attempts), (SELECT count(*) FROM measurements)"
    with closing(sqlite3.connect(path)) as file:
        file.executescript(
            "UPDATE sqlite_sequence SET seq = 9000 WHERE name = 'jobs';"
            "INSERT INTO triggers VALUES (77, 1, 'stack', '2030-01-01 00:00:00.000000')"
        )
        jobs, results = (file.execute(each).fetchall() for each in ("SELECT * FROM jobs", counts))
    with opened(urls.sqlite(path)) as database, database.writing() as db:
        ask = db.exec_driver_sql
        assert ask("SELECT * FROM jobs").all() == [(*row, "default") for row in jobs]
        assert ask(counts).all() == results
        assert ask("SELECT seq FROM sqlite_sequence WHERE name = 'jobs'").all() == [(9000,)]
        assert ask("SELECT runtime FROM triggers WHERE schedule_id = 77").all() == [("",)]
        assert (ask("PRAGMA foreign_keys").scalar(), ask("PRAGMA foreign_key_check").all()) == (
            1,
            [],
        )


@each_release
def test_its_agents_files_are_read_whole(sample, tmp_path, caplog):
    state_dir = shutil.copytree(sample / "agent", tmp_path / "state")
    journals = Spool(state_dir / "spool", "a later boot").journals
    ended, unended = (journals[f"{16 * digit}-1"].report for digit in "ab")
    for found in (ended, unended):
        assert found.cases[0] == case("probe/kernel", "fail", message="wrong")
        assert found.cases[1] == timing(histories.GEMM, 3e13)
    assert ended.attempt.outcome == job_pb2.ATTEMPT_OUTCOME_COMPLETED
    assert ended.attempt.fingerprint.components == {"kernel": "kernel-a"}
    assert unended.attempt.harm.case_id == "soak/steady"
    assert unended.cases[2].verdict == result_pb2.VERDICT_FAIL

    [waiting] = kernel_events.EventQueue(
        KernelLog(tmp_path), state_dir / "events.json", "later"
    ).waiting
    assert (waiting.incident.kind, waiting.boot_id) == ("reset", "boot-1")
    assert [(each.check, each.verdict) for each in state.load(state_dir).checks] == [
        ("probe", "fail")
    ]
    for file in (failing_seeds.FILE, gtt_leaks.FILE):
        assert StateFile(state_dir / file).read() == {"default gpu numerics/sum": {1151: "a"}}
    assert [hold.name for hold in files.active_holds(state_dir)] == ["training"]
    assert Secret.read(state_dir / "credentials/halo") == histories.CREDENTIAL
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def configured(program, command, path, *arguments):
    words = [*arguments, "--config", str(path)]
    return program.commands[command].make_context(command, words, click.Context(program))


@each_release
def test_its_configs_mean_the_same(sample):
    configs = sample / "configs"
    with configured(agent, "serve", configs / "agent.toml") as context:
        config = config_file()
        assert context.params["name"] == "halo-3"
        assert load_runtimes(config, Flags())["nightly"].engine == "podman"
        assert load_thresholds(config, None).gpu_busy == 0.4
        assert len(load_probes(*config)) == 2
        assert [site.check.name for site in load_site_checks(*config)][:1] == ["router"]
    with configured(collector, "serve", configs / "collector.toml") as context:
        assert context.params["prune_after"].days == 90
    with configured(cli, "submit", configs / "cli.toml", "quick") as context:
        assert context.params["timeout"] == 1200
    nightly, upgrades = ScheduleFile(configs / "schedules.toml").schedules
    assert (nightly.spec.params["sizes"], nightly.max_hosts) == ("2048,4096", 4)
    assert upgrades.on_stack_change


@pytest.mark.parametrize("sample", SAMPLES[1:], ids=lambda path: path.name)
def test_what_came_after_the_first_release_is_read_too(sample, tmp_path, monkeypatch):
    sample, problems = shutil.copytree(sample, tmp_path / "sample"), []
    assert renames.present_name(sample / "agent", "halo-old") == "halo"
    [(run, _)] = kept_runs._read_all(runs := sample / "agent/runs/machine", Catalogue(), problems)
    assert (list(run.job.cases), problems) == ([timing(histories.GEMM, 3e13)], [])
    assert run_record.load(runs).runtimes[0].is_failing
    monkeypatch.setenv("XDG_STATE_HOME", str(sample))
    assert settings.load().receivers() == ("ntfy://ntfy.example/halo",)
    with configured(agent, "serve", sample / "configs/agent.toml"):
        runtimes = load_runtimes(config_file(), Flags())
        assert [site.check.name for site in load_site_checks(*config_file())][1] == "images"
    assert (runtimes["vulkan"].trial, runtimes["served"].provides) == (True, "server")
    with configured(collector, "serve", sample / "configs/collector.toml") as context:
        assert len(context.params["notify"]) == 1
    upgrades = ScheduleFile(sample / "configs/schedules.toml").schedules[1]
    assert (upgrades.spec.with_trial, upgrades.required, upgrades.learn_baselines) == (True,) * 3
