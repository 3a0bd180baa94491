"""`apufleet up --install` under a user's systemd, from an environment that has no torch."""

import re

from tests.system.conftest import CONDA

SHELL = "export XDG_RUNTIME_DIR=/run/user/$(id -u) PATH=~/tool/bin:$PATH\n"
UNIT = "~/.config/systemd/user/apufleet-up.service"
PID = "systemctl --user show --value --property=MainPID apufleet-up"
GET = "python3 -c 'import sys, urllib.request as r; r.urlopen(sys.argv[1])'"


def test_the_service_outlives_a_kill_and_a_restart_of_its_manager_and_can_be_removed(machine):
    def alice(script, status=0):
        return machine.run(SHELL + script, "alice", status)

    def wait_for_link():
        # A first try could be the one that starts watching, and would then never end.
        alice("until systemctl --user is-active -q apufleet-up; do ((SECONDS<200)); sleep 1; done")
        return re.search(r"only: (\S+)", alice("apufleet up"))[1]

    alice("python3 -m venv ~/tool; pip install --quiet '/srv/apufleet[collector]'")
    install = f"apufleet up --install --python {CONDA}/bin/python --settle 1h"
    assert "cannot reach a systemd user manager" in alice(install, status=3)

    # This machine has no pam_systemd, which would set it.
    drop_in = "[Service]\nEnvironment=XDG_RUNTIME_DIR=/run/user/%i\n"
    machine.write("/etc/systemd/system/user@.service.d/test.conf", drop_in)
    manager = f"user@{alice('id -u')}"
    machine.run(f"systemctl daemon-reload; systemctl start {manager}")
    try:
        said = alice(install)
        link = re.search(r"only: (\S+)", said)[1]
        assert "loginctl enable-linger" in said
        alice(f"{GET} {link}")
        assert "403" in machine.run(f"{GET} {link}", "bob", status=1)
        (job,) = re.findall(r"^(\w{16}) .* quick$", alice("apufleet jobs"), re.MULTILINE)
        alice(f"apufleet watch {job}")

        alice(f"kill -KILL $({PID}); until [ $({PID}) = 0 ]; do sleep 0.1; done")
        assert wait_for_link() == link
        # As at a boot, or at a login without lingering.
        machine.run(f"systemctl restart {manager}")
        assert wait_for_link() == link
        assert "1 host: 1 healthy" in alice("apufleet status")

        said = alice("apufleet up --install --notify json://127.0.0.1:9/secret-path")
        assert "Messages go to 1 receiver" in said
        assert "secret-path" not in alice(f"cat {UNIT}; ps -eww -o args | grep -v grep")

        alice(f"apufleet up --uninstall; test ! -e {UNIT}; ! pgrep -u alice -f '[ ]-m apufleet_'")
        assert not alice("find ~/.config/systemd -type l")
        assert "is not running" in alice("apufleet status", status=3)
    finally:
        machine.run(f"systemctl stop {manager}")
