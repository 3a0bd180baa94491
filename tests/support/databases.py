"""Empty databases on both engines. PostgreSQL is a throwaway server on loopback."""

import contextlib
import glob
import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.processes import descendants, stopped
from tests.support.programs import free_port, missing, program
from tests.support.waiting import wait_for


class Postgres:
    def __init__(self, *, fsync=False):
        try:
            import psycopg
        except ImportError:
            missing("psycopg is not installed")
        self._psycopg = psycopg
        self._fsync = "on" if fsync else "off"
        debian = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
        self._bin = Path(program("initdb", *debian)).resolve().parent
        # pytest's own directories are closed to the user that the server may have to run as.
        self._user = _unprivileged_user()
        self.directory = Path(tempfile.mkdtemp(prefix="apufleet-postgres-"))
        self._names = (f"test{number}" for number in itertools.count())
        self._process = None
        self.port = free_port()

    def create(self):
        if self._user:
            os.chown(self.directory, self._user.pw_uid, self._user.pw_gid)
        options = ["--username=apufleet", "--auth=trust", "--encoding=UTF8", "--locale=C"]
        done = subprocess.run(
            self._command("initdb", *options, "--no-sync"), cwd="/", capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr

    def start(self):
        settings = [
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            f"fsync={self._fsync}",
        ]
        log = self.directory / "log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                self._command("postgres", f"--port={self.port}", *(f"--{s}" for s in settings)),
                cwd="/",
                stdout=output,
                stderr=output,
            )

        def answers():
            assert self._process.poll() is None, log.read_text()
            return self._answers()

        wait_for(answers, "PostgreSQL to start")

    @contextlib.contextmanager
    def frozen(self):
        """The kernel goes on answering for its connections."""
        with stopped(self._process.pid), stopped(*descendants(self._process.pid)):
            yield

    @contextlib.contextmanager
    def read_only(self):
        def put(setting):
            self.execute(f"ALTER SYSTEM SET default_transaction_read_only = {setting}")
            self.execute("SELECT pg_reload_conf()")
            wait_for(lambda: self.execute("SHOW transaction_read_only") == [(setting,)], setting)

        put("on")
        try:
            yield
        finally:
            put("off")

    def revive(self):
        """Wait until it answers, and start it again if it gives up."""
        wait_for(lambda: self._process.poll() is not None or self._answers(), "PostgreSQL")
        if self._process.poll() is not None:
            self.start()

    def _answers(self):
        try:
            self.execute("SELECT 1")
        except self._psycopg.OperationalError:
            return False
        return True

    def stop(self, how=signal.SIGINT):
        if self._process and self._process.poll() is None:
            self._process.send_signal(how)
            self._process.wait(60)

    def remove(self):
        # With no checkpoint, which would write out every test's database.
        self.stop(signal.SIGQUIT)
        shutil.rmtree(self.directory)

    def url(self, name):
        return f"postgresql://apufleet@127.0.0.1:{self.port}/{name}"

    def execute(self, statement):
        with self._psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self, options=""):
        """The URL of an empty database."""
        name = next(self._names)
        self.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def _command(self, name, *arguments):
        command = [self._bin / name, "-D", self.directory / "data", *arguments]
        if not self._user:
            return command
        ids = [f"--reuid={self._user.pw_uid}", f"--regid={self._user.pw_gid}"]
        return [program("setpriv"), *ids, "--clear-groups", "--pdeathsig=INT", *command]


def _unprivileged_user():
    """Whom to run the server as, since it refuses root. None where we are not root."""
    if os.geteuid() != 0:
        return None
    try:
        return pwd.getpwnam("postgres")
    except KeyError:
        return pwd.getpwnam("nobody")


@contextlib.contextmanager
def running_postgres(**options):
    server = Postgres(**options)
    try:
        server.create()
        server.start()
        yield server
    finally:
        server.remove()


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as server:
        yield server


def _opened(url):
    from apufleet_collector.db import urls
    from apufleet_collector.db.database import opened

    return opened(urls.parse(url))


@pytest.fixture(scope="session")
def migrated_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("migrated") / "template.db"
    with _opened(f"sqlite:///{path}"):
        return path


@pytest.fixture(scope="session")
def migrated_name(postgres):
    with _opened(url := postgres.new_database()):
        return url.rpartition("/")[2]


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """As --db takes it. For `database` it is a copy of a migrated one, which is faster."""
    is_copy, get = "database" in request.fixturenames, request.getfixturevalue
    if request.param == "sqlite":
        if is_copy:
            shutil.copy(get("migrated_file"), tmp_path / "test.db")
        return f"sqlite:///{tmp_path}/test.db"
    return get("postgres").new_database(f"TEMPLATE {get('migrated_name')}" if is_copy else "")


@pytest.fixture
def database(database_url):
    with _opened(database_url) as database:
        yield database
