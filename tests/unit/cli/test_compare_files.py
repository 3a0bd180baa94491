"""`apufleet compare` on files, with no collector."""

import json

import pytest
from click.testing import CliRunner

from apufleet.printing.reports import render
from apufleet.v1.job_pb2 import JOB_STATE_CANCELLED
from apufleet_cli.main import main
from tests.support.made_up_results import case, job
from tests.support.programs import ROOT
from tests.support.timed_cases import timed

BEFORE = job(case("numerics/a"), case("numerics/b", "fail"), timed("m/a", 30e12), timed("m/b", 9))
AFTER = job(case("numerics/a", "fail"), case("numerics/b"), timed("m/a", 15e12), timed("m/b", 9.1))
AFTER.attempts[0].fingerprint.components["torch"] = "2.13.0"
TEXT = render(BEFORE, "json")


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Compare before.json, with this content, to after.json. Return the status and the output."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "after.json").write_text(render(AFTER, "json"))

    def run(content, *arguments):
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / "before.json").write_bytes(data)
        done = CliRunner().invoke(main, ["compare", *(arguments or ("before.json", "after.json"))])
        assert done.exception is None or isinstance(done.exception, SystemExit)
        return done.exit_code, " ".join(done.output.split())

    return run


def test_it_tells_the_stack_the_verdicts_and_the_speeds(compare):
    status, text = compare(TEXT)
    assert status == 1
    assert "torch 2.12.0+rocm7.2 -> 2.13.0" in text
    assert "m/a 30 TFLOP/s 15 TFLOP/s 50 % slower *" in text
    assert "1 case worked before and failed after." in text
    assert "1 case recovered." in text
    assert text.endswith("1 slower, 0 faster.")


def test_a_file_is_the_same_as_itself(compare):
    status, text = compare(TEXT, "before.json", "before.json")
    assert (status, text.endswith("No speed moved beyond its noise.")) == (0, True)


def test_json_and_a_choice_of_cases(compare):
    status, text = compare(TEXT, "before.json", "after.json", "--json", "--case", "m/a")
    (only,) = json.loads(text)["cases"]
    assert (status, only["change"], only["difference"]) == (0, -0.5, "DIFFERENCE_SLOWER")


def test_many_quiet_speeds_leave_room_for_the_one_that_moved(compare, tmp_path):
    steady = [timed(f"m/{number}", 100) for number in range(100)]
    (tmp_path / "after.json").write_text(render(job(*steady, timed("m/slow", 50)), "json"))
    _, text = compare(render(job(*steady, timed("m/slow", 100)), "json"))
    assert "m/slow" in text
    assert "and 91 more" in text


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        json.dumps([json.loads(TEXT)]),
        json.dumps(json.loads(TEXT) | {"ofALaterRelease": 1}),
    ],
    ids=["bom", "utf-16", "crlf", "list", "later"],
)
def test_a_file_may_be_saved_in_other_ways(compare, content):
    assert compare(content) == compare(TEXT)


def test_a_file_of_the_first_release(compare):
    content = (ROOT / "tests/unit/cli/run_of_0.1.0.json").read_text()
    document = json.loads(content)
    product = next(each for each in document["cases"] if each["id"] == "matmul/fp32/128")
    product["measurements"][0]["value"] /= 2
    product["conditions"] = "CONDITIONS_CLEAN"
    with open("after.json", "w") as file:
        json.dump(document, file)
    status, text = compare(content)
    assert (status, "50 % slower *" in text) == (0, True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "before.json is empty"),
        (TEXT[: len(TEXT) // 2], "before.json is cut off"),
        (TEXT + TEXT, "before.json has more after its JSON"),
        (render(BEFORE, "markdown"), "before.json is Markdown"),
        (render(BEFORE, "junit"), "before.json is XML"),
        (b"\x1f\x8b\x08\xff", "before.json is not JSON"),
        ('{"name": "x"}', "before.json holds no job"),
        ('{"id": "a", "spec": {}, "cases": 3}', "before.json holds a damaged job"),
        (TEXT.replace("0.25", "9" * 400), "before.json holds a damaged job"),
        (TEXT.replace("VERDICT_PASS", "\\ud800"), "before.json holds a damaged job"),
        ("[]", "before.json has no results to compare"),
    ],
    ids=range(11),
)
def test_a_file_that_will_not_do_is_named_with_the_cause(compare, content, cause):
    status, text = compare(content)
    assert (status, cause in text) == (2, True), text


def test_a_missing_file_is_not_taken_for_a_host(compare):
    status, text = compare(TEXT, "before.json", "aftr.json")
    assert (status, "cannot read aftr.json: No such file" in text) == (2, True)


def test_a_file_with_several_hosts_needs_a_choice_unless_one_matches(compare):
    def several(*hosts):
        return render([job(*BEFORE.cases, host=host) for host in hosts], "json")

    status, text = compare(several("halo-2", "halo-3"))
    assert (status, "choose one of each" in text) == (2, True)
    assert (
        "on halo-3" in compare(several("halo-2", "halo-3"), "before.json:halo-3", "after.json")[1]
    )
    status, text = compare(several("halo-1", "halo-2"))
    assert (status, "no match on the other side: before has halo-2:rocm" in text) == (1, True)


def test_a_run_that_was_cancelled_is_no_all_clear(compare, tmp_path):
    cut_short = job(case("numerics/a"))
    cut_short.state = JOB_STATE_CANCELLED
    (tmp_path / "after.json").write_text(render(cut_short, "json"))
    status, text = compare(TEXT)
    assert (status, "was not tested in full; its job is cancelled" in text) == (3, True)


def test_a_run_on_the_cpu_is_not_simply_the_same_as_one_on_the_gpu(compare, tmp_path):
    before, after = job(case("numerics/a")), job(case("numerics/a"))
    before.cases[0].device, after.cases[0].device = "gpu:0", "cpu"
    (tmp_path / "after.json").write_text(render(after, "json"))
    assert "before ran on gpu:0 and after on cpu" in compare(render(before, "json"))[1]
