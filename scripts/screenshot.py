"""Draw the README's picture of the fleet page: `make screenshot`."""

import tempfile
from pathlib import Path

from tests.support import browser, showcase
from tests.support.fleet import Fleet
from tests.support.programs import ROOT
from tests.support.scripted_agent import Script
from tests.support.waiting import wait_for

with tempfile.TemporaryDirectory() as directory, browser.chromium() as chromium:
    showcase.build(database := Path(directory, "showcase.db"))
    fleet, script = Fleet(Path(directory)), Script()
    try:
        collector = fleet.collector("--db", f"sqlite:///{database}")
        showcase.connect(script, collector)
        wait_for(lambda: "not said yet" not in collector.get("/")[1], "the hosts' states")
        browser.emulate(chromium, 1280, 1170)
        chromium.get(collector.url)
        chromium.save_screenshot(ROOT / "docs/fleet-page.png")
    finally:
        for each in script.opened:
            each.close()
        fleet.close()
