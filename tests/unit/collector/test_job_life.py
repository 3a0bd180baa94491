"""The life of a job, in the store, on both engines."""

import pytest

from apufleet.errors import Conflict
from apufleet.v1.agent_pb2 import AttemptKey, OfferReply
from apufleet.v1.result_pb2 import BETTER_HIGHER, VERDICT_FAIL, CaseResult, Measurement
from apufleet_collector.db.columns import OUTCOMES, STATES, VERDICTS
from apufleet_collector.dispatch import offers, reports
from apufleet_collector.hosts import connections
from apufleet_collector.jobs import transitions
from tests.support.scripted_agent import case, report


def resolution(job):
    return STATES.word(job.state), VERDICTS.word(job.verdict)


def outcomes(job):
    return [(attempt.number, OUTCOMES.word(attempt.outcome)) for attempt in job.attempts]


def fall_silent(store, offer):
    store.wait(offer.limit.seconds + offers.GRACE.total_seconds())
    store.sweep()


@pytest.fixture
def host_epoch(store):
    return store.connect()


def test_a_result_comes_back_exactly(store, host_epoch):
    spec = {"params": {"sizes": "8,16"}, "seed": 0, "variants": [{}], "timeout": {"seconds": 9}}
    [queued] = store.submit(spec=spec)
    key = store.start(host_epoch).key
    numbers = [
        Measurement(name="z", value=0.1 + 0.2, unit="s", samples=[5e-324, 1.7e308, -1]),
        Measurement(name="a", value=2.0**62 + 1024, unit="FLOP/s", better=BETTER_HIGHER),
    ]
    cases = [
        case("probe/z", "warn", message="100% 'é'\n\x1b[0m😀", details={"": "", "k": "\\u0000"}),
        case("matmul/a", variant="K=" + "v" * 9000, seconds=1 / 3, measurements=numbers),
        case("matmul/a", "skip", ended_check=True),
    ]
    sent = report(key, *cases)
    sent.attempt.environments.add(variant="default", variables={"HSA_ENABLE_SDMA": "0"})
    started = store.now
    store.wait(2.000001)
    assert not store.write(reports.store_report, host_epoch.host_id, sent)

    for each in cases:
        each.attempt = 1
    sent.attempt.number = 1
    sent.attempt.started_at.FromDatetime(started)
    sent.attempt.ended_at.FromDatetime(store.now)
    job = store.job(queued.id)
    assert list(job.cases) == cases
    assert list(job.attempts) == [sent.attempt]
    assert job.spec == queued.spec
    assert (job.spec.HasField("seed"), job.spec.seed, len(job.spec.variants)) == (True, 0, 1)
    assert (resolution(job), job.reason) == (("finished", "warn"), "probe/z: 100% 'é'")
    assert (job.tally.passed, job.tally.warned, job.tally.skipped) == (1, 1, 1)


def test_now_goes_first_and_the_rest_in_order_whatever_the_clock(store, host_epoch):
    [first] = store.submit()
    store.wait(-30)
    [second], [urgent] = store.submit(), store.submit(now=True)
    assert store.job(urgent.id).reason == "next on halo"
    assert store.job(first.id).reason == f"behind job {urgent.id}"
    offer = store.start(host_epoch)
    assert (offer.key.job_id, offer.now) == (urgent.id, True)
    assert store.offer(host_epoch) is None
    store.report(host_epoch, offer.key)
    assert [store.run(host_epoch).id, store.run(host_epoch).id] == [first.id, second.id]


def test_an_older_epoch_cannot_dispatch_or_mark_the_host_gone(store, host_epoch):
    newer = store.connect()
    [job] = store.submit()
    with pytest.raises(connections.Replaced):
        store.offer(host_epoch)
    assert store.see(host_epoch, connected=False) == {host_epoch}
    assert store.read(offers.due).offers == [newer.host_id]
    assert store.start(newer).key.job_id == job.id


def test_declining_and_yielding_use_no_retry(store, host_epoch):
    [job] = store.submit()
    for _ in range(7):
        offer = store.offer(host_epoch)
        store.write(offers.answer, host_epoch, OfferReply(key=offer.key, reason="busy"))
        assert store.job(job.id).reason == "next on halo; the host declined it: busy"
        job = store.run(host_epoch, outcome="yielded")
    assert resolution(job) == ("queued", None)
    assert outcomes(job) == [(number, "yielded") for number in range(2, 15, 2)]


@pytest.mark.parametrize(("found", "verdict"), [("pass", "error"), ("fail", "fail")])
def test_a_lost_job_is_retried_five_times(store, host_epoch, found, verdict):
    store.submit()
    job = store.run(host_epoch, case("probe/a", found), outcome="lost")
    for _ in range(5):
        assert STATES.word(job.state) == "queued"
        job = store.run(host_epoch, outcome="lost", reason="killed")
    assert resolution(job) == ("finished", verdict)
    assert job.reason.startswith("probe/a" if found == "fail" else "gave up after 6 lost attempts")


def test_hello_withdraws_what_never_started_and_loses_what_did(store, host_epoch):
    [job] = store.submit()
    store.offer(host_epoch)
    host_epoch = store.connect()
    assert outcomes(store.job(job.id)) == []

    # The acceptance never arrived, but the agent lists the attempt.
    key = store.offer(host_epoch).key
    stranger = AttemptKey(job_id="unknown", number=1)
    store.connect(attempts=[key, stranger])
    assert store.unwanted == [stranger]
    assert resolution(store.job(job.id)) == ("running", None)

    store.connect()
    job = store.job(job.id)
    assert (resolution(job), outcomes(job)) == (("queued", None), [(2, "lost")])


def test_silence_is_a_loss_only_after_the_grace_and_a_late_report_replaces_it(store, host_epoch):
    [job] = store.submit()
    offer = store.start(host_epoch)
    store.wait(-1)
    fall_silent(store, offer)
    assert outcomes(store.job(job.id)) == [(1, None)]
    store.wait(1)
    store.sweep()
    assert outcomes(store.job(job.id)) == [(1, "lost")]

    store.report(host_epoch, offer.key, case("probe/a"))
    job = store.job(job.id)
    assert (resolution(job), outcomes(job)) == (("finished", "pass"), [(1, "completed")])
    assert not store.report(host_epoch, offer.key, case("probe/a", "fail"))
    assert store.job(job.id) == job


def test_a_late_report_replaces_the_error_of_a_job_that_ran_out_of_retries(store, host_epoch):
    [job] = store.submit()
    for _ in range(6):
        fall_silent(store, offer := store.start(host_epoch))
    assert resolution(store.job(job.id)) == ("finished", "error")
    store.report(host_epoch, offer.key, case("probe/a"))
    assert resolution(store.job(job.id)) == ("finished", "pass")


@pytest.mark.parametrize(("found", "verdict"), [("pass", "error"), ("fail", "fail")])
def test_a_late_report_does_not_reopen_an_expired_job(store, host_epoch, found, verdict):
    [job] = store.submit(deadline={"seconds": 10})
    offer = store.start(host_epoch)
    store.wait(20)
    store.sweep()
    assert resolution(store.job(job.id)) == ("running", None)
    fall_silent(store, offer)
    store.report(host_epoch, offer.key, case("probe/a", found))
    job = store.job(job.id)
    assert (resolution(job), len(job.cases)) == (("expired", verdict), 1)


def test_a_job_past_its_deadline_is_not_offered(store, host_epoch):
    store.submit(deadline={"seconds": 10})
    store.wait(10)
    assert store.offer(host_epoch) is None


def test_a_cancelled_job_holds_its_host_until_the_attempt_is_reported(store, host_epoch):
    [job], [following] = store.submit(), store.submit()
    key = store.start(host_epoch).key
    cancelled = store.write(transitions.cancel, job.id)
    assert (resolution(cancelled), outcomes(cancelled)) == (("cancelled", "error"), [(1, None)])
    store.wait(1)
    assert store.write(transitions.cancel, job.id) == cancelled
    assert store.read(offers.due).cancels == {host_epoch.host_id: key}
    assert store.offer(host_epoch) is None
    assert store.job(following.id).reason == f"behind job {job.id}"

    store.report(host_epoch, key, case("probe/a"))
    assert resolution(store.job(job.id)) == ("cancelled", "error")
    assert store.job(job.id).ended_at == cancelled.ended_at
    assert store.run(host_epoch).id == following.id
    with pytest.raises(Conflict, match="already finished"):
        store.write(transitions.cancel, following.id)


def test_a_job_resumes_on_the_same_stack_and_starts_again_on_another(store, host_epoch):
    [job] = store.submit()
    failure = case("probe/a", "fail", message="wrong", ended_check=True)
    assert resolution(store.run(host_epoch, failure, outcome="yielded")) == ("queued", "fail")
    store.run(host_epoch, outcome="lost", stack=None)
    offer = store.start(host_epoch)
    assert offer.fingerprint_digest == "a"
    assert list(offer.finished) == [case("probe/a", "fail", ended_check=True)]
    store.report(host_epoch, offer.key, case("matmul/b"), outcome="yielded")
    assert [each.attempt for each in store.job(job.id).cases] == [1, 3]

    assert (
        resolution(store.run(host_epoch, case("probe/a"), outcome="yielded", stack="b"))[1] is None
    )
    offer = store.start(host_epoch)
    assert (offer.fingerprint_digest, list(offer.finished)) == ("b", [case("probe/a")])
    store.report(host_epoch, offer.key, case("matmul/b"), stack="b")
    job = store.job(job.id)
    assert (resolution(job), job.tally.passed, job.tally.failed) == (("finished", "pass"), 2, 0)
    assert [each.attempt for each in job.cases] == [4, 5]
    assert [each.attempt for each in job.superseded_cases] == [1, 3]


@pytest.mark.parametrize("earlier", [[], [case("probe/a")]])
def test_an_attempt_that_could_not_start_is_an_error_with_its_reason(store, host_epoch, earlier):
    store.submit()
    store.run(host_epoch, *earlier, outcome="yielded")
    job = store.run(host_epoch, reason="no such interpreter", stack=None)
    assert (resolution(job), job.reason) == (("finished", "error"), "no such interpreter")


@pytest.mark.parametrize("outcome", ["timed_out", "crashed"])
def test_a_hang_or_a_crash_is_not_retried(store, host_epoch, outcome):
    store.submit()
    job = store.run(
        host_epoch, case("probe/a", "fail", message="died"), outcome=outcome, reason="x"
    )
    assert (resolution(job), job.reason) == (("finished", "fail"), "probe/a: died")


def test_a_host_cannot_report_on_the_job_of_another(store, host_epoch):
    [job] = store.submit()
    key = store.start(host_epoch).key
    assert "no attempt 1" in store.report(store.connect("other"), key, CaseResult(id="x"))
    assert resolution(store.job(job.id)) == ("running", None)


@pytest.mark.parametrize("late_first", [True, False])
def test_a_case_that_ran_again_while_its_report_was_late_counts_once(store, late_first):
    host_epoch = store.connect()
    [job] = store.submit()
    first = store.start(host_epoch).key
    host_epoch = store.connect()
    second = store.start(host_epoch).key
    reports = [(first, "pass"), (second, "fail")]
    for key, verdict in reports if late_first else reports[::-1]:
        assert not store.report(host_epoch, key, case("probe/a"), case("probe/b", verdict))
    job = store.job(job.id)
    assert [each.id for each in job.cases].count("probe/a") == 1
    assert (job.tally.failed, job.verdict) == (1, VERDICT_FAIL)
