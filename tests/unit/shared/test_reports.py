"""Markdown and JUnit XML, read back by real parsers, and the options that choose them."""

from xml.etree import ElementTree

import click
import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

from apufleet.format_options import format_options
from apufleet.options import Command, Program
from apufleet.printing import junit, markdown
from apufleet.printing.reports import render
from tests.support.made_up_results import STACK, case, job, wrong

AWKWARD = (
    "a|b \\| <b>x</b> &lt; [l](u) ![i](u) `c` *e* _e_ ~~s~~ ]]>\n```\n# h\n\x00\x1b[2J\ufffe é"
)
RESET = {"kind": "reset", "message": "GPU reset begin!", "seconds_since_boot": 12.5}


def parsed(text):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)


def filled_with(text):
    """A job with this text wherever a host or a user can put some."""
    bad = case(f"numerics/f/{text}", "fail", text, numbers=[(text, 1, text)], stderr=text)
    bad.details[text] = text.replace("\n", " ")
    filled = job(
        *[bad] * 30,
        case(f"attention/flash/{text.replace('/', '')}/fp16", "skip", text),
        case("probe/a", message=text.replace("\n", " ")),
        host=text,
        reason=text,
        events=[{"message": text}],
    )
    filled.attempts[0].fingerprint.components[text] = text
    return filled


def test_markdown_is_a_bug_report_with_failures_first():
    text = markdown.report([job(case("probe/a"), wrong("numerics/mm/tall/fp16"), events=[RESET])])
    story = [
        "### FAIL numerics/mm/tall/fp16 on gpu:0",
        "mm(a[4096, 64], b[64, 8]) in fp16: result has 12 wrong elements",
        "**where:** rows 4090 to 4095",
        "**repeats:** yes",
        "**hint:** try another BLAS",
        "```sh\napufleet-agent run numerics --case numerics/mm/tall/fp16 --seed 7\n```",
        "[12.500] reset: GPU reset begin!",
        f"| digest | {STACK['digest']} |",
        "| firmware.mes | 0x80 |",
        "| pass | probe/a |",
    ]
    places = [text.index(part) for part in story]
    assert places == sorted(places)


def test_no_text_changes_the_structure_of_markdown():
    def structure(text):
        tokens = parsed(markdown.report([filled_with(text)] * 2))
        inline = [child for token in tokens for child in token.children or ()]
        return [token.type for token in tokens + inline if token.type != "text"]

    assert structure(AWKWARD) == structure("plain\ntext")


def test_markdown_reads_back_as_the_text_that_went_in():
    line = AWKWARD.partition("\n")[0]
    tokens = parsed(markdown.report([job(case("probe/a", message=line))]))
    assert line in ["".join(child.content for child in token.children or ()) for token in tokens]


def test_several_jobs_in_markdown_start_with_the_worst():
    text = markdown.report([job(case("probe/a"), host="good"), job(wrong("a/b"), host="bad")])
    assert text.startswith("# 2 jobs: 1 pass, 1 fail\n")
    assert text.index("on bad: fail") < text.index("on good: pass")


def test_junit_has_an_element_for_each_verdict():
    cases = [case(f"probe/{name}", name, f"it is {name}") for name in ("warn", "skip", "error")]
    root = ElementTree.fromstring(
        junit.report([job(case("probe/ok"), *cases, wrong("numerics/a"), events=[RESET])])
    )
    (suite,) = root
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == list("5111")
    assert (root.get("tests"), root.get("time")) == ("5", "1.250")
    children = [[child.tag for child in each] for each in suite.iter("testcase")]
    assert children == [[], ["system-out"], ["skipped"], ["error"], ["failure"]]
    assert suite.findtext("testcase/system-out") == "warning: it is warn"
    assert "rerun: apufleet-agent run" in suite.findtext("testcase/failure")
    assert "GPU reset" in suite.findtext("system-err")
    properties = {each.get("name"): each.get("value") for each in suite.iter("property")}
    assert properties["fingerprint"] == STACK["digest"]
    assert properties["fingerprint.firmware.mes"] == "0x80"


def test_junit_names_are_unique_across_jobs_and_variants():
    cases = [case("probe/a", variant=name) for name in ("default", "K=1")]
    root = ElementTree.fromstring(junit.report([job(*cases, id="1"), job(*cases, id="2")]))
    assert len({(each.get("classname"), each.get("name")) for each in root.iter("testcase")}) == 4


@pytest.mark.parametrize(
    ("unfinished", "message"),
    [
        (
            job(state="JOB_STATE_EXPIRED", attempts=[], reason="late"),
            "expired, and never ran: late",
        ),
        (job(case("probe/a"), state="JOB_STATE_CANCELLED"), "cancelled"),
        (job(case("probe/a", "skip", "no")), "finished: nothing was tested: probe/a: no"),
    ],
)
def test_a_job_that_did_not_test_is_an_error_in_junit(unfinished, message):
    root = ElementTree.fromstring(junit.report([unfinished]))
    assert root.get("errors") == "1"
    assert root.find(".//error").get("message") == message


def test_junit_stays_well_formed_whatever_the_text():
    root = ElementTree.fromstring(junit.report([filled_with(AWKWARD)]).encode("ascii"))
    assert "<b>x</b> &lt;" in root.findtext(".//failure")
    assert r"\x00\x1b[2J\ufffe é" in root.findtext(".//failure")


def test_a_table_can_go_to_a_file():
    assert render(job(case("probe/a")), "table").startswith("Job 0123456789abcdef on halo-1")


@pytest.mark.parametrize(
    ("arguments", "env", "expected"),
    [
        ("", {}, "None"),
        ("--json", {}, "json"),
        ("--json --format json", {}, "json"),
        ("--json", {"APUFLEET_FORMAT": "junit"}, "json"),
        ("--format markdown", {"APUFLEET_JSON": "1"}, "markdown"),
        (
            "--json --format junit",
            {},
            "Error: --json and --format junit conflict; give one of them",
        ),
    ],
)
def test_a_flag_beats_a_variable_and_two_flags_conflict(arguments, env, expected):
    @click.command(cls=Command)
    @format_options
    def show(form):
        click.echo(str(form))

    result = CliRunner().invoke(Program("p", commands=[show]), f"show {arguments}", env=env)
    assert (result.output.strip(), result.exit_code) == (expected, 2 * ("Error" in expected))
