"""The fleet page in a real browser, on a made-up fleet whose hosts send markup."""

import re
from datetime import UTC, datetime

import pytest
from selenium.webdriver.common.by import By

from apufleet.policy.health import Assessment
from apufleet.v1.health_pb2 import HEALTH_FAILING, HEALTH_HEALTHY
from apufleet_collector.views.fleet import HostSummary
from apufleet_collector.web import grid
from tests.integration.collector.browsing import follow, texts
from tests.support import showcase
from tests.support.browser import chromium, emulate
from tests.support.fleet import Fleet
from tests.support.scripted_agent import Script
from tests.support.showcase import BROKEN, MARKUP, OFFLINE, UPGRADED
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    directory = tmp_path_factory.mktemp("page")
    showcase.build(directory / "showcase.db", days=10, text=MARKUP)
    fleet, script = Fleet(directory), Script()
    collector = fleet.collector("--db", f"sqlite:///{directory}/showcase.db")
    showcase.connect(script, collector, MARKUP)
    wait_for(lambda: "not said yet" not in collector.get("/")[1], "the hosts' states")
    yield collector
    for each in script.opened:
        each.close()
    fleet.close()


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def test_from_the_findings_to_a_failed_case(collector, browser):
    emulate(browser, 1200, 900)
    browser.get(collector.url)
    failure, regression = texts(browser, ".finding")
    assert f"{BROKEN}: numerics/matmul/tall/fp16 used to pass and now fails" in failure
    assert re.search(r"3\d % slower.*rocm 7.1.1 -> 7.2.0.*points to the build", regression, re.S)
    assert "3 hosts: " in regression
    assert [name.split()[0] for name in texts(browser, ".grid tbody th")][:5] == [
        BROKEN,
        *UPGRADED,
        OFFLINE,
    ]

    assert len(texts(browser, ".grid .verdict.slower")) == 2 * len(UPGRADED)

    follow(browser, ".grid .verdict.fail")
    assert texts(browser, "h2")[0] == "Failures and warnings"
    assert "apufleet-agent run numerics" in texts(browser, ".case.fail")[0]
    assert re.search(r"causal\s+pass in fp16, bf16\W+pass\W+pass", texts(browser, "main")[0])
    assert "83 °C" in texts(browser, "main")[0]


def test_filters(collector, browser):
    browser.get(collector.url)
    browser.find_element(By.NAME, "q").send_keys("rack=b")
    browser.find_element(By.CSS_SELECTOR, "option[value=offline]").click()
    follow(browser, "button")
    assert texts(browser, ".grid tbody th") == [OFFLINE]


def test_a_hosts_charts_mark_its_stack_change(collector, browser):
    browser.get(f"{collector.url}/hosts/{UPGRADED[1]}")
    assert "busy: llama-server is using the GPU" in texts(browser, "dl")[0]
    assert "slower than its baseline" in texts(browser, "figcaption")[0]
    figure = browser.find_element(By.TAG_NAME, "figure")
    mark = figure.find_element(By.CSS_SELECTOR, ".change").rect["x"]
    dots = [dot.rect for dot in figure.find_elements(By.TAG_NAME, "circle")]
    before, after = (
        [dot["y"] for dot in dots if (dot["x"] > mark) == late] for late in (False, True)
    )
    assert (len(before), len(after)) == (6, 4)
    assert max(before) < min(after)
    assert any("rocm 7.1.1 -> 7.2.0" in row for row in texts(browser, "tbody tr"))


def test_schedules_show_their_next_time_and_coverage(collector, browser):
    browser.get(f"{collector.url}/schedules")
    [schedule] = texts(browser, ".schedule")
    assert re.search(r"next\s+\w{3} \d{4}-", schedule)
    assert "tested 8 of 8 hosts" in schedule


def test_text_stays_text_and_every_page_fits_a_phone(collector, browser):
    with collector.client() as client:
        job, findings = next(client.jobs(host=BROKEN, states="finished")), list(client.findings())
    with_markup = ["/", "/findings", f"/hosts/{UPGRADED[1]}", f"/jobs/{job.id}?all=1", "/jobs"]
    emulate(browser, 360, 700, "dark")
    for path in [*with_markup, "/schedules", *(f"/findings/{each.id}" for each in findings[:2])]:
        browser.get(collector.url + path)
        shown = texts(browser, "main")[0]
        assert "<script>" in shown or path not in with_markup, path
        assert "\u202e" not in shown, path
        assert texts(browser, "main script, img") == [], path
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 360, path
    # A blocked script or a request to another host would be logged.
    assert browser.get_log("browser") == []
    dark = browser.find_element(By.TAG_NAME, "body").value_of_css_property("background-color")
    emulate(browser, 360, 700, "light")
    assert (
        browser.find_element(By.TAG_NAME, "body").value_of_css_property("background-color") != dark
    )


def test_it_refreshes_itself_and_keeps_what_is_open(collector, browser):
    browser.get(f"{collector.url}/hosts/{BROKEN}")
    browser.find_element(By.TAG_NAME, "summary").click()
    browser.execute_script("document.body.dataset.refresh = 0.1; later()")
    with collector.client() as client:
        client.cordon(BROKEN, reason="new fans")
        wait_for(lambda: "new fans" in texts(browser, "dl")[0], "the page to change")
        client.uncordon(BROKEN)
    assert texts(browser, "details[open]") != []


@pytest.mark.parametrize(
    ("path", "status", "said"),
    [
        ("/hosts/halo-1", 404, "did you mean"),
        ("/jobs/%00", 400, "NUL"),
        ("/jobs?after=x", 400, "page_token"),
        ("/nowhere", 404, "no such page"),
        ("/?page=%C2%B2&show=<b>", 200, "No host matches"),
    ],
)
def test_a_wrong_address_gets_a_reason(collector, path, status, said):
    got, text = collector.get(path)
    assert (got, said in text, "<b>No" in text) == (status, True, False)


def test_a_thousand_hosts_come_a_page_at_a_time_the_worst_first():
    now = datetime.now(UTC)
    members = [HostSummary(f"h{n:04}", {}, True, "idle", "", "", now, "", "") for n in range(1000)]
    judged = {each.name: Assessment(HEALTH_HEALTHY, []) for each in members}
    judged["h0999"] = Assessment(HEALTH_FAILING, [])
    first = grid.build(members, judged, [], {})
    assert (first.rows.last, len(first.rows.items)) == (10, 100)
    assert [row.host.name for row in first.rows.items[:2]] == ["h0999", "h0000"]
    assert first.counts == {"failing": 1, "healthy": 999}
    assert grid.build(members, judged, [], {"page": "99"}).rows.items[-1].host.name == "h0998"
