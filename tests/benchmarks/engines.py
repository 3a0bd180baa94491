"""Both databases, syncing to disk as they do in use. BENCH_DB names one of them alone."""

import contextlib
import os
import sys

from tests.support.databases import running_postgres

ENGINES = ("sqlite", "postgresql")


def chosen():
    named = os.environ.get("BENCH_DB")
    if named and named not in ENGINES:
        sys.exit(f"BENCH_DB must be {' or '.join(ENGINES)}")
    return [named] if named else ENGINES


@contextlib.contextmanager
def empty_database(engine, directory):
    """Its URL, as --db takes it."""
    if engine == "sqlite":
        yield f"sqlite:///{directory}/bench.db"
        return
    with running_postgres(fsync=True) as server:
        yield server.new_database()
