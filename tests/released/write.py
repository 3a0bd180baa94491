"""Write this version's samples, which later ones must open. See docs/maintainers/releasing.md."""

import argparse
import asyncio
import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import msgspec
from sqlalchemy import insert

from apufleet import __version__
from apufleet.v1.agent_pb2 import AttemptKey, AttemptReport
from apufleet.v1.check_pb2 import Catalogue
from apufleet.v1.job_pb2 import Job
from apufleet.v1.standing_pb2 import HealthRecord
from apufleet_agent.config.origins import Origin
from apufleet_agent.daemon import renames
from apufleet_agent.health import run_record
from apufleet_agent.health.state import SavedState, save
from apufleet_agent.holds import files
from apufleet_agent.jobs import failing_seeds, gtt_leaks, kept_runs
from apufleet_agent.reports import kernel_events
from apufleet_agent.reports.spool import Spool
from apufleet_agent.state_files import StateFile
from apufleet_agent.telemetry.incidents import Incident
from apufleet_cli.up.settings import Settings
from apufleet_collector.db import schema, urls
from apufleet_collector.db.database import opened
from apufleet_collector.hosts import news
from apufleet_collector.notify import outbox
from apufleet_collector.notify.tracking import Tracker
from tests.support import histories
from tests.support.programs import BIN, ROOT
from tests.support.scripted_agent import case, report, timing
from tests.unit.collector.conftest import Store

HERE = Path(__file__).parent
BOOT = "boot-1"
# 2030-01-01.
TIME = 1893456000.0


def leave_a_message(store):
    """One that waits for its receiver, with its troubles, and news that is yet to be read."""
    store.write(outbox.register, ["json"], None)
    tracker = Tracker("https://fleet", timedelta(minutes=15), store.now)
    for _ in range(3):
        store.write(tracker.update, store.read(tracker.changed))
        store.wait(300)
        store.write(tracker.tell)
    with store.database.writing() as db:
        news.note(db, 1)


def write_database(sample, scratch):
    with opened(urls.sqlite(path := scratch / "collector.db")) as database:
        histories.fill(store := Store(database))
        leave_a_message(store)
        with database.writing() as db:
            db.execute(insert(schema.probe), {"id": 1, "offline_before": store.now, "filler": b""})
            nothing = "left out of the sample"
            db.execute(
                insert(schema.authority), {"id": 1, "certificate": nothing, "private_key": nothing}
            )
        facts, counts = histories.facts(store), histories.counts(database)
    if empty := [name for name, count in counts.items() if not count]:
        print(f"warning: tests/support/histories.py puts nothing in {empty}", file=sys.stderr)
    with closing(sqlite3.connect(path)) as file:
        (sample / "database.sql").write_text("\n".join([*file.iterdump(), ""]), encoding="utf-8")
    lines = [f" {json.dumps(name)}: {json.dumps(found)}" for name, found in facts.items()]
    (sample / "database.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


async def write_spool(directory):
    spool = Spool(directory, BOOT)
    ended, unended = (spool.begin(AttemptKey(job_id=16 * digit, number=1)) for digit in "ab")
    for journal in (ended, unended):
        for result in (case("probe/kernel", "fail", message="wrong"), timing(histories.GEMM, 3e13)):
            await journal.about_to_run(case(result.id, "unspecified"), 1.0)
            journal.add(AttemptReport(cases=[result]))
    ended.add(AttemptReport(attempt=report(ended.report.key).attempt))
    await unended.about_to_run(case("soak/steady", "unspecified"), 2.0)


def write_agent_state(state):
    for directory in ("credentials", files.DIRECTORY):
        (state / directory).mkdir(parents=True)
    asyncio.run(write_spool(state / "spool"))
    (state / "agent-id").write_text("0" * 32)
    (state / "credentials/halo").write_text(f"{histories.CREDENTIAL.reveal()}\n")
    run = {"job_id": "a" * 16, "time": TIME}
    failed = {"state": "CASE_STATE_FAILED", "ids": ["probe/kernel"], "device": "gpu:0", "run": run}
    place = {"check": "probe", "runtime": "default", "device": "gpu"}
    record = HealthRecord(standings=[{**place, "troubles": [failed], "tested": run}])
    save(state, SavedState("halo", record.SerializeToString()))
    for file in (failing_seeds.FILE, gtt_leaks.FILE):
        with StateFile(state / file).entry("default gpu numerics/sum") as notes:
            notes[1151] = "a"
    incident = Incident("reset", "0000:c5:00.0", "GPU reset begin!", 7, 60.0, 7, 60.0)
    waiting = kernel_events._State(
        [kernel_events.Waiting(incident, BOOT, 60.0, TIME)], BOOT, 7, [incident]
    )
    (state / "events.json").write_bytes(msgspec.json.encode(waiting))
    # Until the year 2500.
    claim = files.Claim("training", "ada", 16725225600.0)
    (state / files.DIRECTORY / f"sample{files.SUFFIX}").write_bytes(msgspec.json.encode(claim))
    for lock in state.glob("*.lock"):
        lock.unlink()
    renames.note(state, "halo-old", "halo")
    (runs := state / "runs/machine").mkdir(parents=True)
    origin = Origin("default", "torch", "/opt/venvs/rocm/bin/python", "--python")
    job = Job(id="c" * 16, cases=[timing(histories.GEMM, 3e13)])
    kept_runs._add(runs, kept_runs._run(job, origin, Catalogue()), origin, {})
    tested = run_record.Tested(origin, record.SerializeToString(), used_at=TIME)
    run_record.save(runs, run_record.RunRecord((tested,)))


def write_up_settings(path):
    given = Settings(name="halo", llama_cpp="/usr/bin", notify=("ntfy://ntfy.example/halo",))
    path.parent.mkdir(parents=True)
    path.write_bytes(msgspec.json.encode(given))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--overwrite", action="store_true", help="if it is not yet released")
    parser.add_argument("--into", type=Path, default=HERE / __version__, metavar="DIR")
    options = parser.parse_args()
    if options.into.exists() and not (options.overwrite and (options.into / "api.binpb").exists()):
        sys.exit(f"{options.into} exists; give --overwrite if it is the sample of no release yet")
    with tempfile.TemporaryDirectory() as scratch:
        sample = Path(scratch, "sample")
        shutil.copytree(HERE / "configs", sample / "configs", ignore=lambda *_: ["__pycache__"])
        write_database(sample, Path(scratch))
        write_agent_state(sample / "agent")
        write_up_settings(sample / "apufleet/up/settings.json")
        image = ["build", "--exclude-source-info", "--output", sample / "api.binpb"]
        subprocess.run([BIN / "buf", *image], cwd=ROOT, check=True)
        shutil.rmtree(options.into, ignore_errors=True)
        shutil.copytree(sample, options.into)
    print(f"wrote {options.into}")


if __name__ == "__main__":
    main()
