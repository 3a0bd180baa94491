"""The migrations, the constraints and the manual's queries, on both engines."""

import re

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import exc, func, inspect, select, text

from apufleet.errors import Unavailable
from apufleet_collector.db import migrations, schema, urls
from apufleet_collector.db.database import opened
from tests.support.programs import ROOT
from tests.support.scripted_agent import case

MANUAL = (ROOT / "docs/reference/database.md").read_text()


def layout(db):
    """What Alembic's comparison leaves out."""
    inspector = inspect(db)
    return {
        table: (
            inspector.get_pk_constraint(table),
            inspector.get_table_options(table),
            [repr(column["type"]) for column in inspector.get_columns(table)],
            {
                index["name"]: list(map(str, index.get("dialect_options", {}).values()))
                for index in inspector.get_indexes(table)
            },
        )
        for table in schema.metadata.tables
    }


def test_the_migrations_equal_the_models(database):
    with database.writing() as db:
        options = {"version_table": migrations.VERSION_TABLE, "compare_server_default": True}
        assert compare_metadata(MigrationContext.configure(db, opts=options), schema.metadata) == []
        migrated = layout(db)
        db.execute(text("DROP VIEW case_results"))
        schema.metadata.drop_all(db)
        schema.metadata.create_all(db)
        assert layout(db) == migrated


def test_a_database_from_a_newer_release_is_refused(database):
    with database.writing() as db:
        db.execute(text("UPDATE apufleet_schema SET version_num = '9999'"))
    with pytest.raises(Unavailable, match="'9999', from a release newer"):
        database.prepare()


def test_postgresql_must_be_able_to_hold_any_text(postgres):
    url = urls.parse(postgres.new_database("TEMPLATE template0 ENCODING 'LATIN1'"))
    with pytest.raises(Unavailable, match="must be UTF8"), opened(url):
        pass


def test_the_database_itself_refuses_two_jobs_at_once_on_a_host(store):
    host_epoch = store.connect()
    for _ in range(2):
        store.submit()
    store.run(host_epoch)
    store.start(host_epoch)
    for statement in (
        "UPDATE jobs SET state = 'running'",
        "UPDATE attempts SET outcome = NULL",
        "UPDATE attempts SET job_id = 1",
        "DELETE FROM hosts",
    ):
        with pytest.raises(exc.IntegrityError), store.database.writing() as db:
            db.execute(text(statement))


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_sqlite_commits_are_durable(database):
    with database.reading() as db:
        assert db.scalar(text("PRAGMA journal_mode")) == "wal"
        assert db.scalar(text("PRAGMA synchronous")) == 2


def test_what_hosts_share_is_stored_once(store):
    host_epochs = [store.connect(name) for name in "abc"]
    store.submit()
    for host_epoch in host_epochs:
        store.run(host_epoch, case("probe/a", measurements=[{"name": "time", "unit": "s"}]))
    with store.database.reading() as db:
        for table in (schema.cases, schema.quantities, schema.fingerprints, schema.catalogues):
            assert db.scalar(select(func.count()).select_from(table)) == 1


def test_the_manual_names_every_table():
    assert [table for table in schema.metadata.tables if f"| `{table}` |" not in MANUAL] == []


def test_the_queries_in_the_manual_give_the_right_answers(store):
    a, b = store.connect("a"), store.connect("b")
    store.submit()
    store.submit("a")

    def gemm(speed):
        numbers = [{"name": "throughput", "value": speed, "unit": "FLOP/s"}, {"name": "time"}]
        return case("matmul/bf16/4096", measurements=numbers)

    store.run(a, case("probe/old", "fail"), outcome="yielded", stack="old")
    store.run(a, gemm(30e12))
    failed = store.run(b, gemm(20e12), case("probe/kernel", "fail", message="wrong"), stack="b")
    store.run(a, case("probe/kernel", "warn"))
    with store.database.reading() as db:
        answers = [
            [tuple(row) for row in db.execute(text(query))]
            for query in re.findall(r"```sql\n(.*?)```", MANUAL, re.DOTALL)
        ]
    assert answers == [
        [("a", "warn"), ("b", "fail")],
        [("b", failed.id, "probe/kernel", "cpu", "wrong")],
        [("b", "cpu", "kernel-b", 20.0), ("a", "cpu", "kernel-a", 30.0)],
    ]
