"""The fleet page in a real browser: hosts of every health, long lists, and signing in."""

import re
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from apufleet.policy.health import name_of
from apufleet.stacks import build_of
from apufleet.tokens import Secret
from apufleet.v1.agent_pb2 import AgedEvent
from apufleet_collector.db import urls
from apufleet_collector.db.database import opened
from apufleet_collector.dispatch import offers
from apufleet_collector.hosts import kernel_events
from tests.integration.collector.browsing import follow, refresh, texts, typing
from tests.support import health_model
from tests.support.browser import chromium, emulate
from tests.support.fleet import Fleet
from tests.support.scripted_agent import case, fingerprint, hello, timing
from tests.support.stores import Store

LONG = [f"inference-cluster-west-building-12-rack-07-chassis-3-node-{n}" for n in (1, 2)]
LABELS = {
    "halo-1": {"room": "Lab 2"},
    "halo-10": {"room": "lab 2", "owner": "o'neil"},
    "halo-2": {"room": "lab"},
    **dict.fromkeys(LONG),
}
# By host: the day of its upgrade, counted back from today, and its speed after that.
SLOWED = {"halo-1": (9, 0.8), "halo-10": (6, 0.5), "halo-2": (4, 0.9)}
# More than a page holds, of each.
ENDED, OPEN, SERIES, STACKS, EVENTS = 52, 51, 13, 16, 201
BUSY = LONG[0]
# In the order in which the page lists them.
HEALTHS = {
    "broken": "failing",
    BUSY: "failing",
    "wedged": "failing",
    LONG[1]: "untested",
    "two-runtimes": "untested",
    "upgraded": "untested",
    "old": "stale",
    **dict.fromkeys(SLOWED, "degraded"),
    "sound": "healthy",
}
WRONG = [f"numerics/wrong/{number:02}" for number in range(12)]


def build(store):
    store.now = datetime.now(UTC) - timedelta(days=14, hours=1)
    health_model.Host(store, "old").run()
    host_epochs = {name: store.connect(name, labels=labels) for name, labels in LABELS.items()}

    def run(name, *cases, **attempt):
        store.submit(name)
        store.run(host_epochs[name], *cases, **attempt)

    for days_ago in range(14, 0, -1):
        for name, (upgraded, slowed) in SLOWED.items():
            speed, stack = (slowed, "b") if days_ago <= upgraded else (1, "a")
            while store.jobs(host=name, states=["JOB_STATE_QUEUED"]):
                store.run(host_epochs[name], case("probe/kernel"), stack=stack)
            run(name, case("probe/kernel"), timing("matmul/bf16/4096", 30e12 * speed), stack=stack)
        store.live(86400, *host_epochs.values())
    # Each device has findings of its own.
    for verdict, count in (("pass", ENDED + OPEN), ("fail", ENDED + OPEN), ("pass", ENDED)):
        cases = [case("probe/kernel", verdict) for _ in range(count)]
        for number, each in enumerate(cases):
            each.device = f"gpu:{number}"
        run(BUSY, *cases)
    events = [{"sequence": n, "kind": "note", "message": f"line {n}"} for n in range(EVENTS)]
    timings = [timing(f"matmul/bf16/{4096 + n}", 30e12) for n in range(SERIES)]
    run(BUSY, *timings, kernel_events=events)
    aged = [AgedEvent(event=each) for each in events[:20]]
    store.write(kernel_events.store, host_epochs[BUSY].host_id, aged)
    for number in range(STACKS - 1):
        store.connect(BUSY, stack=str(number))
    for name in SLOWED:
        store.connect(name, labels=LABELS[name], stack="b")
    store.submit(LONG[1])
    _add_other_healths(store)


def _add_other_healths(store):
    names = ("sound", "broken", "wedged", "upgraded", "two-runtimes")
    _, broken, wedged, upgraded, _ = hosts = [health_model.Host(store, name) for name in names]
    for host in hosts:
        host.run()
    # Two jobs fail, and then the latest is green.
    broken.run("numerics", {"numerics/deep": "fail"})
    broken.end(
        broken.start("numerics", cases=["wrong"]),
        *(
            case(name, "fail", message="wrong", details={"rerun": f"again {name}"})
            for name in WRONG
        ),
    )
    broken.run()
    wedged.wedge()
    wedged.say()
    upgraded.connect("b")
    said = hello("two-runtimes", catalogue=health_model.CATALOGUE)
    said.host.runtimes.add().CopyFrom(said.host.runtimes[0])
    said.host.runtimes[1].name = "nightly"
    store.write(offers.connect, said, "::1")


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    directory = tmp_path_factory.mktemp("crowded")
    with opened(urls.sqlite(directory / "crowded.db")) as database:
        build(Store(database))
    fleet = Fleet(directory)
    yield fleet.collector("--db", f"sqlite:///{directory}/crowded.db", secure=True)
    fleet.close()


@pytest.fixture(scope="module")
def viewer(collector):
    return collector.token("viewer")


@pytest.fixture(scope="module")
def browser(collector, viewer):
    with chromium() as browser:
        # The collector's CA is seconds old.
        browser.execute_cdp_cmd("Security.setIgnoreCertificateErrors", {"ignore": True})
        emulate(browser, 1200, 900)
        with typing(browser, viewer):
            browser.get(f"{collector.url}/schedules")
        yield browser


def on_all_pages(browser, selector, pager):
    found = texts(browser, selector)
    while texts(browser, pager):
        follow(browser, pager)
        found += texts(browser, selector)
    return found


def search_jobs(browser, typed):
    box = browser.find_element(By.NAME, "host")
    browser.execute_script("arguments[0].value = arguments[1]", box, typed)
    follow(browser, "button")


@pytest.mark.parametrize(
    ("query", "counts"),
    [
        ("", [3, 3, 1, 3, 1]),
        ("?runtime=default&q=o&show=stale&page=2", [2, 1, 1, 3, 2]),
        ("?runtime=nightly", [0, 1, 0, 0, 0]),
    ],
)
def test_tiles_add_up_keep_the_filters_and_open_what_they_count(collector, browser, query, counts):
    browser.get(f"{collector.url}/{query}")
    assert texts(browser, ".counts b") == list(map(str, counts))
    assert texts(browser, ".totals b")[0] == str(sum(counts))
    links = browser.find_elements(By.CSS_SELECTOR, ".counts a, .totals a")
    for text, address in [(each.text, each.get_attribute("href")) for each in links]:
        page = collector.get(address.removeprefix(collector.url))[1]
        assert page.count('<th scope="row">') == int(text.split()[0]), text


def test_a_red_cell_leads_to_the_failing_case_and_the_host_lists_all(collector, browser):
    browser.get(f"{collector.url}/?q=broken")
    follow(browser, ".grid .verdict.fail")
    assert f"again {WRONG[0]}" in texts(browser, ".case")[0]
    [command] = texts(browser, ".reason pre")
    assert re.fullmatch("apufleet submit numerics .* --host broken .*", command)

    follow(browser, "h1 .host")
    browser.find_element(By.CSS_SELECTOR, ".reason summary").click()
    assert texts(browser, ".reason .cases a") == [*WRONG, "numerics/deep"]
    assert texts(browser, ".reason pre") == [command]
    # Left to itself, the job's page tells only the first three of these in full.
    follow(browser, WRONG[-1], By.LINK_TEXT)
    assert f"again {WRONG[-1]}" in texts(browser, ".case")[0]


def test_a_phone_shows_each_hosts_whole_name_and_the_apis_health_and_reason(collector, browser):
    with collector.client() as client:
        hosts = {each.name: each for each in client.hosts()}
    assert {name: name_of(host.health) for name, host in hosts.items()} == HEALTHS
    emulate(browser, 320, 640)
    browser.get(collector.url)
    assert texts(browser, ".grid .host") == list(HEALTHS)
    for (name, health), row in zip(HEALTHS.items(), texts(browser, ".grid tbody"), strict=True):
        assert health in row
        assert all(each.cause in row for each in hosts[name].health_reasons[:1])
    too_wide = """return [...document.querySelectorAll("main *")]
        .filter(each => each.getBoundingClientRect().right > 320
            || each.scrollWidth > each.clientWidth + 1)
        .map(each => each.className)"""
    assert browser.execute_script(too_wide) == ["unseen"]
    emulate(browser, 1200, 900)
    assert len(texts(browser, ".grid tbody:has([href$=upgraded]) .outdated")) == 3


def test_a_pass_on_an_older_build_is_grey_and_says_why(collector, browser):
    old, new = (build_of(fingerprint(stack).components) for stack in "ab")
    why = f"it ran on build {old}, and the build is now {new}"
    browser.get(f"{collector.url}/?q=upgraded")
    cell = browser.find_element(By.CSS_SELECTOR, ".outdated [data-check=matmul]")
    assert cell.get_attribute("title").endswith(why)
    follow(browser, ".grid .host")
    [told] = [each for each in texts(browser, ".checks .outdated") if "matmul" in each]
    assert why in told


def test_a_grouped_finding_has_the_worst_figure_and_each_hosts_own_date(collector, browser):
    browser.get(f"{collector.url}/findings?page=2")
    assert texts(browser, ".regression h3") == ["3 hosts: up to 50 % slower in matmul/bf16/4096"]
    assert texts(browser, ".regression li") == [
        "halo-10: 50 % slower in matmul/bf16/4096 · began 6d ago",
        "halo-1: 20 % slower in matmul/bf16/4096 · began 9d ago",
        "halo-2: 10 % slower in matmul/bf16/4096 · began 4d ago",
    ]
    assert len(texts(browser, ".regression time")) == 3
    title = "3 hosts: regression, up to 50 % slower in matmul/bf16/4096"
    assert title in collector.cli("findings").stdout.splitlines()


@pytest.mark.parametrize(
    ("path", "item", "key", "count"),
    [
        ("/findings", ".finding", "page", OPEN + 2),
        ("/findings", "tbody tr", "after", ENDED),
        (f"/hosts/{BUSY}?case=*", "figure", "charts", SERIES),
        (f"/hosts/{BUSY}", "#stacks + .scroll tbody tr", "stacks", STACKS),
        (f"/hosts/{BUSY}", "#events + .scroll tbody tr", "events", 20),
        (f"/hosts/{BUSY}", ".finding", "findings", OPEN),
    ],
)
def test_a_pager_leads_to_the_rest_of_a_list(collector, browser, path, item, key, count):
    browser.get(collector.url + path)
    assert len(texts(browser, item)) < count
    assert len(on_all_pages(browser, item, f"#pager-{key} [rel=next]")) == count
    assert texts(browser, "[rel=prev], [rel=first]")


def test_a_notice_leads_to_the_other_charts_and_to_a_jobs_other_events(collector, browser):
    browser.get(f"{collector.url}/hosts/{BUSY}")
    assert len(texts(browser, "figure")) == 1
    follow(browser, f"Chart all {SERIES} series", By.LINK_TEXT)
    follow(browser, "figure a")
    follow(browser, f"All {EVENTS} events", By.LINK_TEXT)
    assert len(texts(browser, "#events + pre")[0].splitlines()) == EVENTS


def test_jobs_filter_by_state_and_by_part_of_a_name(collector, browser):
    browser.get(f"{collector.url}/jobs")
    for typed, hosts in {"ALO-1": ["halo-1", "halo-10"], "halo-1": ["halo-1"], "%": []}.items():
        search_jobs(browser, typed)
        assert sorted(set(texts(browser, "td .host"))) == hosts
    Select(browser.find_element(By.NAME, "state")).select_by_value("queued")
    search_jobs(browser, "node")
    assert texts(browser, "td .host") == [LONG[1]]


def test_a_label_with_a_space_can_be_searched_for(collector, browser):
    browser.get(f"{collector.url}/hosts/halo-1")
    follow(browser, "room=Lab 2", By.LINK_TEXT)
    assert sorted(texts(browser, ".grid .host")) == ["halo-1", "halo-10"]
    for typed, hosts in {
        'room="lab 2" owner=o\'neil': ["halo-10"],
        "10 room=\u201clab 2\u201d": ["halo-10"],
        "room=lab halo": ["halo-2"],
        'room="lab halo"': [],
        "halo-?": ["halo-1", "halo-2"],
    }.items():
        page = collector.get(f"/?{urlencode({'q': typed})}")[1]
        assert re.findall('scope="row">.*>(.+)</a>', page) == hosts, typed


def test_a_refresh_keeps_what_is_chosen_and_typed(collector, browser):
    browser.get(f"{collector.url}/jobs?verdict=pass")
    Select(browser.find_element(By.NAME, "state")).select_by_value("queued")
    Select(browser.find_element(By.NAME, "verdict")).select_by_value("")
    browser.find_element(By.NAME, "host").send_keys("hal")
    before = browser.find_element(By.TAG_NAME, "main")
    refresh(browser)
    assert browser.find_element(By.TAG_NAME, "main") == before
    browser.execute_script("lastUsed -= LEFT_AFTER_MS + 1")
    refresh(browser)
    assert browser.find_element(By.TAG_NAME, "main") != before
    assert browser.switch_to.active_element.get_attribute("name") == "host"
    fields = browser.find_elements(By.CSS_SELECTOR, "input, select")
    assert [each.get_property("value") for each in fields] == ["hal", "queued", ""]


def test_a_revoked_token_says_so_and_a_join_token_gets_another_try(collector, browser, viewer):
    def notices():
        refresh(browser)
        return texts(browser, "#cut-off:not([hidden])")

    browser.get(f"{collector.url}/schedules")
    browser.set_network_conditions(offline=True, latency=0, throughput=0)
    assert "The collector is not answering" in notices()[0]
    browser.delete_network_conditions()
    assert notices() == []
    with collector.client() as client:
        client.revoke_token(token_id := Secret.parse(viewer).id)
    assert f"token {token_id} has been revoked" in notices()[0]

    with typing(browser, collector.token("join")):
        browser.refresh()
    assert "is a join token, which only lets agents join" in texts(browser, "body")[0]
    with typing(browser, collector.token("viewer")):
        follow(browser, "Try another token", By.LINK_TEXT)
    assert len(texts(browser, ".grid .host")) == len(HEALTHS)
