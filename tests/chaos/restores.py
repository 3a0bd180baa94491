"""Backing up a chaos run's database, and putting the backup in its place."""

import json
import sqlite3
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from apufleet_collector.db import urls
from apufleet_collector.maintenance import backups


@contextmanager
def backup(url):
    with tempfile.TemporaryDirectory() as directory:
        backups.back_up(urls.parse(url), path := Path(directory, "backup.db"))
        yield path


def replace(rig, path):
    """Restore the backup. On PostgreSQL, collectors may be running, as in a failover."""
    if rig.postgres:
        fresh, name = rig.postgres.new_database(), rig.url.rpartition("/")[2]
        backups.restore(path, urls.parse(fresh))
        rig.postgres.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        rig.postgres.execute(
            f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'"
        )
        rig.postgres.execute(f"ALTER DATABASE {name} RENAME TO replaced")
        rig.postgres.execute(f"ALTER DATABASE {fresh.rpartition('/')[2]} RENAME TO {name}")
        rig.postgres.execute("ALTER DATABASE replaced ALLOW_CONNECTIONS true")
        _note_forgotten(rig.evidence, rig.postgres.url("replaced"), path)
        rig.postgres.execute("DROP DATABASE replaced")
    else:
        _note_forgotten(rig.evidence, rig.url, path)
        for file in rig.collectors[0].daemon.state_dir.glob("collector.db*"):
            file.unlink()
        backups.restore(path, urls.parse(rig.url))


def _note_forgotten(evidence, url, restored):
    with backup(url) as latest:
        (jobs, nonces), (kept_jobs, kept_nonces) = _contents(latest), _contents(restored)
    evidence.forgotten |= jobs - kept_jobs
    evidence.destroyed |= nonces - kept_nonces


def _contents(path):
    with closing(sqlite3.connect(path)) as db:
        jobs = {job for (job,) in db.execute("SELECT public_id FROM jobs")}
        details = db.execute("SELECT details FROM case_results WHERE details IS NOT NULL")
        return jobs, {json.loads(each).get("nonce") for (each,) in details}
