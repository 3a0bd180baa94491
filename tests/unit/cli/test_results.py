import re

from apufleet.printing.reports import render
from apufleet.printing.several_jobs import print_results
from apufleet.v1.job_pb2 import JOB_STATE_EXPIRED, JOB_STATE_FINISHED, Job
from apufleet.v1.result_pb2 import VERDICT_ERROR, VERDICT_FAIL, VERDICT_PASS


def finished(host, verdict, cases=1):
    cases = [{"check": "c", "id": f"c/{host}/{n}", "verdict": verdict} for n in range(cases)]
    fields = {"state": JOB_STATE_FINISHED, "verdict": verdict, "attempts": [{}], "cases": cases}
    return Job(id=f"id-{host}", host=host, **fields)


def test_verbose_prints_each_job_in_full(capsys):
    print_results([finished("a", VERDICT_PASS), finished("b", VERDICT_PASS)], verbose=True)
    text = capsys.readouterr().out
    assert "c/a/0" in text
    assert "c/b/0" in text
    assert text.endswith("2 jobs: 2 pass\n")


def test_many_jobs_get_a_table_with_failures_and_absent_hosts(capsys):
    jobs = [finished(f"good{n}", VERDICT_PASS) for n in range(5)]
    jobs += [finished(f"broken{n}", VERDICT_ERROR) for n in range(12)]
    jobs += [finished("bad", VERDICT_FAIL, cases=50)]
    jobs += [Job(id="id-off", host="off", state=JOB_STATE_EXPIRED, verdict=VERDICT_ERROR)]
    print_results(jobs)
    text = capsys.readouterr().out
    assert re.findall(r"^id-(\w+)", text, re.M) == ["bad", "broken0", "broken1", "broken2"]
    assert re.search(r"^error +also on broken3, .* and 4 more$", text, re.M)
    assert "c/good0" not in text
    assert "FAIL c/bad/0" in text
    assert "c/bad (50)" in text
    assert text.endswith("Never ran on: off\n19 jobs: 5 pass, 1 fail, 12 error, 1 expired\n")
    print_results(jobs, verbose=True)
    assert re.findall(r"^id-\w+", capsys.readouterr().out, re.M) == [job.id for job in jobs]


def test_two_jobs_of_one_host_are_told_apart_by_runtime(capsys):
    jobs = [finished(host, VERDICT_PASS) for host in "aab"]
    for job, runtime in zip(jobs, ("rocm", "vulkan", "rocm"), strict=True):
        job.spec.runtime = runtime
    print_results(jobs)
    places = ["a:rocm", "a:vulkan", "b"]
    assert re.findall(r"^id-\w +(\S+)", capsys.readouterr().out, re.MULTILINE) == places
    assert re.findall('<testsuite name="(.*?)"', render(jobs, "junit")) == places
    assert re.findall(r"# apufleet job \S+ on (\S+): ", render(jobs, "markdown")) == places
