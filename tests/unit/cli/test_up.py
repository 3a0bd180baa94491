"""What `apufleet up` remembers, where it puts the agent, and the unit that it writes."""

import os
import subprocess
from types import SimpleNamespace

import pytest

from apufleet import up_files
from apufleet.errors import InvalidInput
from apufleet.state_dirs import default_state_dir, exclusive, write_private
from apufleet.tokens import ADMIN_FILE, Secret
from apufleet_cli.up import box, schedules, service, settings
from apufleet_cli.up.settings import Settings
from tests.support.programs import program


@pytest.fixture(autouse=True)
def state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


def test_an_option_replaces_its_own_value_and_is_kept_until_forgotten():
    settings.save(Settings().changed({"llama-cpp": "/a", "python": "/p", "notify": ("x", "y")}))
    later = settings.load().changed({"llama-cpp": "/b", "notify": ("z",)}, forget=["python"])
    assert (later.flags(), later.receivers()) == (["--llama-cpp=/b"], ("z",))
    with pytest.raises(InvalidInput, match="conflict"):
        later.changed({"python": "/p"}, forget=["python"])


def test_the_config_may_have_the_receivers_and_the_name(tmp_path):
    (config := tmp_path / "box.toml").write_text('notify = "ntfy://topic"\nname = "halo"')
    with_config = Settings(config=str(config))
    assert (with_config.receivers(), with_config.first_name()) == (("ntfy://topic",), "halo")
    config.write_text("notify = [1]")
    with pytest.raises(InvalidInput, match="notify: expected a list of URLs"):
        with_config.receivers()


@pytest.mark.parametrize("content", [b"", b"{", b"\xff", b'{"ports": [1, 99999]}'])
def test_damaged_settings_are_named(content):
    write_private(up_files.directory() / "settings.json", content)
    with pytest.raises(InvalidInput, match=r"settings\.json is damaged"):
        settings.load()


def test_the_directory_of_another_fleets_agent_is_left_alone():
    usual, pin = default_state_dir("agent"), "o" + "a" * 52
    write_private(up_files.collector_dir() / ADMIN_FILE, Secret.make(pin).reveal().encode())
    write_private(usual / "credentials/halo", Secret.make(pin).reveal().encode())
    assert box.agent_dir() == usual
    with exclusive(usual / "agent.lock", "agent"):
        assert box.agent_dir() == up_files.spare_agent_dir()
    write_private(usual / "credentials/halo", Secret.make("o" + "b" * 52).reveal().encode())
    assert box.agent_dir() == up_files.spare_agent_dir()


def test_the_night_is_the_machines(monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    monkeypatch.setattr("tzlocal.unix._cache_tz_name", None)
    applied = []
    schedules.add_schedules(SimpleNamespace(apply_schedules=applied.extend))
    assert [each.time_zone for each in applied if each.cron] == ["Asia/Tokyo"]


def test_the_service_keeps_what_bears_on_it_and_no_secret_of_ours(monkeypatch):
    given = {"VIRTUAL_ENV": "/v", "https_proxy": "p", "APUFLEET_NOTIFY": "s", "HF_TOKEN": "t"}
    monkeypatch.setattr(os, "environ", given)
    kept = service.environment({"HSA_USE_SVM": "0", "TMPDIR": "/tmp/shell"})
    assert kept == {"HSA_USE_SVM": "0", "VIRTUAL_ENV": "/v", "https_proxy": "p"}


@pytest.mark.parametrize("folder", ["plain", "50% of %h", "o'brien $HOME ${x} \\ \""])
def test_systemd_accepts_the_unit_whatever_the_paths(tmp_path, folder):
    (python := tmp_path / folder / "python").parent.mkdir()
    python.touch(0o755)
    text = service.unit([str(python), "up"], {"PATH": f"{python.parent}\n[Unit]", "A": "$B"})
    (unit := tmp_path / service.NAME).write_text(text)
    verify = [program("systemd-analyze"), "verify", "--recursive-errors=no", unit]
    verified = subprocess.run(verify, capture_output=True, text=True)
    assert (verified.returncode, verified.stderr) == (0, "")
    assert text.count("\n[Unit]") == 1
    assert '\nEnvironment="A=$B"\n' in text
