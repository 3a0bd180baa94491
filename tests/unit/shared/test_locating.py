"""Which collector a client takes where `apufleet up` may be one of them."""

import pytest

from apufleet import up_files
from apufleet.client import locating
from apufleet.errors import InvalidInput, Unavailable
from apufleet.names import Address
from apufleet.state_dirs import default_state_dir, write_private
from apufleet.tokens import ADMIN_FILE, Secret
from tests.support.programs import free_port

UP = Address("127.0.0.1", 4000)
OWN, FLEETS = Secret.make("o" + "a" * 52), Secret.make("o" + "b" * 52)


def store(directory, token):
    write_private(directory / ADMIN_FILE, token.reveal().encode())


@pytest.fixture(autouse=True)
def usual(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(locating, "USUAL", Address("127.0.0.1", free_port()))
    monkeypatch.setattr("apufleet.client.channel.SERVICE_COLLECTOR", tmp_path / "service")
    return locating.USUAL


@pytest.fixture
def up(usual):
    store(up_files.collector_dir(), OWN)
    with up_files.announced(up_files.Running(1, str(UP), "")):
        yield


def test_with_no_up_nothing_changes(usual):
    with pytest.raises(InvalidInput, match="no token"):
        locating.locate(None, None)
    store(default_state_dir("collector"), FLEETS)
    assert locating.locate(None, None) == (usual, FLEETS)


def test_up_does_not_answer_for_a_collector_that_is_down(up, usual):
    store(default_state_dir("collector"), FLEETS)
    with pytest.raises(Unavailable, match=f"give --collector {UP}"):
        locating.locate(None, None)


def test_up_on_the_usual_port_is_found_beside_the_files_of_an_old_collector(usual):
    store(default_state_dir("collector"), FLEETS)
    store(up_files.collector_dir(), OWN)
    with up_files.announced(up_files.Running(1, str(usual), "")):
        assert locating.locate(None, None) == (usual, OWN)


def test_a_running_up_is_found(up):
    assert locating.locate(None, None) == (UP, OWN)
    assert locating.locate(Address("localhost", UP.port), None)[1] == OWN
    assert locating.locate(None, viewer := Secret.make(OWN.pin)) == (UP, viewer)


def test_whatever_names_another_collector_wins(up, usual, tmp_path, monkeypatch):
    assert locating.locate(None, FLEETS) == (usual, FLEETS)
    with pytest.raises(InvalidInput, match="no token"):
        locating.locate(Address("fleet.example", UP.port), None)
    store(tmp_path / "named", FLEETS)
    for name, value in {"TOKEN": FLEETS.reveal(), "STATE_DIR": tmp_path / "named"}.items():
        with monkeypatch.context() as patch:
            patch.setenv(f"APUFLEET_{name}", str(value))
            assert locating.locate(None, None) == (usual, FLEETS)


def test_a_running_collector_of_the_users_stays_the_default(up, fleet, monkeypatch):
    collector = fleet.collector(secure=True)
    store(default_state_dir("collector"), token := Secret.parse(collector.admin_token))
    address = Address("127.0.0.1", int(collector.address.partition(":")[2]))
    monkeypatch.setattr(locating, "USUAL", address)
    assert locating.locate(None, None) == (address, token)


def test_the_file_that_a_killed_up_leaves_does_not_count():
    store(up_files.collector_dir(), OWN)
    with up_files.announced(up_files.Running(1, str(UP), "")):
        left = (path := up_files.directory() / "running.json").read_bytes()
    path.write_bytes(left)
    with pytest.raises(Unavailable, match="`apufleet up` is not running"):
        locating.locate(None, None)
