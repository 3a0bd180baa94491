"""The table of commands, which are imported on demand."""

import subprocess
import sys

from apufleet_cli.main import main


def test_each_name_leads_to_the_command_of_that_name():
    assert [command.name for command in main.commands.values()] == list(main.commands)


def test_status_does_not_import_the_other_commands():
    others = {"apufleet_cli.demo", "apufleet_cli.jobs", "apufleet_cli.schedules", "msgspec"}
    code = (
        "import sys; from apufleet_cli.main import main;"
        "main(['status', '--help'], standalone_mode=False);"
        f"sys.exit(', '.join({others} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
