import gc
import os
import signal
import sys

import pytest

# Must be set before gRPC is first imported, or it breaks the children that tests spawn.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
# Test processes that each spin a thread on every core run several times slower.
os.environ["OMP_NUM_THREADS"] = "1"
for name in [name for name in os.environ if name.startswith("APUFLEET_")]:
    del os.environ[name]
# The tests keep every core busy, and would starve their own unattended jobs.
os.environ["APUFLEET_WORKER_PRIORITY"] = "usual"
# Keep pytest's rewritten modules, which every worker would otherwise make anew in every run.
sys.dont_write_bytecode = False
# Run in the background, we would ignore SIGINT, and children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Collection makes a million objects that all live on. See pytest_collection_finish.
gc.disable()

pytest.register_assert_rewrite("tests.unit.collector.simulation")
pytest_plugins = [
    "tests.support.databases",
    "tests.support.fleet",
    "tests.support.light_runtime",
    "tests.support.model_servers",
    "tests.support.receivers",
    "tests.support.scripted_agent",
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Send the tests that use a module's fixtures to one xdist worker, which builds them once."""
    for item in items:
        definitions = item._fixtureinfo.name2fixturedefs.values()
        if any(found[-1].scope == "module" for found in definitions):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_collection_finish():
    """Spare the garbage collector from walking through torch and every test, again and again."""
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


@pytest.fixture(scope="session", autouse=True)
def forked_programs():
    from tests.support import fleet

    fleet.FORK = True


@pytest.fixture(autouse=True)
def no_terminal_width(monkeypatch):
    """pytest-xdist sets one for its workers."""
    monkeypatch.delenv("COLUMNS", raising=False)


@pytest.fixture(scope="session", autouse=True)
def no_real_state(tmp_path_factory):
    """Keep the tests from reading or adding to the runs and the `up` of whoever runs them."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state-home"))
