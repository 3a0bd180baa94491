"""install.sh and both units, under systemd."""

from tests.system.installed import VENV

STATE = "/var/lib/apufleet-agent"
HELPERS = "systemctl list-units --plain --no-legend 'apufleet-background@*' | cut -d' ' -f1"


def test_the_script_joins_the_host_and_probes_inside_the_sandbox(machine, installation):
    assert "This host is connected to its collector." in installation
    assert "The probe passed inside apufleet-agent." in installation
    machine.run("test ! -e /etc/apufleet/join.token")
    assert "Permission denied" in machine.run(f"ls {VENV}", "bob", status=2)


def test_a_job_passes_and_any_user_can_ask_the_agent_for_its_health(machine, installed):
    # The doctor warns of a CPU build of torch beside the simulated GPU.
    assert installed.outcome("quick")["verdict"] in ("VERDICT_PASS", "VERDICT_WARN")
    machine.wait_until("apufleet-agent health")
    # With the file out of reach, only the socket can answer.
    machine.run(f"mount --bind /dev/null {STATE}/standing.json")
    try:
        for user in ("bob", "nobody"):
            assert machine.run("apufleet-agent health", user).startswith("APUFLEET OK")
    finally:
        machine.run(f"umount {STATE}/standing.json")


def test_a_worker_is_confined_and_only_an_unattended_one_stands_back(machine, installed):
    with installed.waiting_job():
        worker = installed.worker()
        status = machine.run(f"cat /proc/{worker}/status")
        assert all(line in status for line in (f"CapEff:\t{0:016}", "Seccomp:\t2"))
        assert machine.run(f"ps -o nice= {worker}") == "19"
        assert "/apufleet.slice/" in machine.run(f"cat /proc/{worker}/cgroup")
        machine.run(f"cd /proc/{worker}; test ! -e autogroup || grep 'nice 19' autogroup")
        installed.wait_for_weight(2)
    installed.wait_for_weight(None)
    with installed.waiting_job("--now"):
        installed.worker()
        installed.wait_for_weight(None)


def test_a_users_hold_ends_the_worker_before_its_command_starts(machine, installed):
    with installed.waiting_job():
        installed.worker()
        assert machine.run("apufleet-agent hold -- pgrep -cx waiting", "bob", status=1)[-1] == "0"


def test_a_killed_agent_leaves_nothing_behind_and_comes_back(machine, installed):
    with installed.waiting_job():
        worker = installed.worker()
        installed.wait_for_weight(2)
        machine.run("systemctl kill --signal=KILL --kill-whom=main apufleet-agent")
        machine.wait_until(f"test ! -e /proc/{worker}")
        installed.wait_for_weight(None)
        assert installed.worker() != worker


def test_the_weight_comes_back_when_the_shell_that_lowered_it_is_killed(machine, installed):
    with installed.waiting_job():
        worker = installed.worker()
        installed.wait_for_weight(2)
        unit = machine.run(HELPERS)
        flock = machine.run(f"systemctl show --value --property=MainPID '{unit}'")
        machine.run(f"kill -KILL $(pgrep --parent {flock} -x sh)")
        installed.wait_for_weight(None)
        assert installed.worker() == worker


def test_the_end_of_a_second_request_leaves_the_first_its_low_weight(machine, installed):
    connect = "from socket import *; socket(AF_UNIX).connect('/run/apufleet-background.sock')"
    with installed.waiting_job():
        installed.worker()
        installed.wait_for_weight(2)
        first = machine.run(HELPERS)
        machine.run(f'python3 -c "{connect}"')
        second = machine.wait_until(f"{HELPERS} | grep -Fvx '{first}'")
        machine.run(f"systemctl stop '{second}'")
        assert machine.run("systemctl show --value --property=CPUWeight apufleet.slice") == "2"
    installed.wait_for_weight(None)


def test_a_reload_reads_the_runtimes(machine, installed):
    machine.run(
        f"echo 'runtimes.second.python = \"{VENV}\"' >>/etc/apufleet/agent.toml\n"
        "systemctl reload apufleet-agent"
    )
    machine.wait_until("apufleet hosts --json | grep second")
    installed.configure()


def test_a_stop_is_clean(machine, installed):
    machine.run("systemctl stop apufleet-agent")
    said = machine.run("journalctl --unit=apufleet-agent --invocation=0")
    installed.configure()
    assert "INFO stopped" in said
    assert "ERROR" not in said


def test_both_services_and_a_timed_hold_outlast_a_reboot(machine, installed):
    machine.run("apufleet-agent hold mine --for 1h", "bob")
    machine.reboot()
    installed.wait_for_connection()
    assert "mine" in machine.run("apufleet-agent hold")
    machine.run("apufleet-agent hold --release mine", "bob")
    assert installed.outcome("transfer")["verdict"] == "VERDICT_PASS"
