"""Seeded rounds of timings, judged as `qualify` judges them."""

import random

from apufleet.client.qualifying import DEFAULT_ROUNDS
from apufleet.policy import qualification, slowdowns
from apufleet.policy.qualification import Sides
from apufleet.v1.comparison_pb2 import Subject
from apufleet.v1.job_pb2 import JOB_STATE_FINISHED, Job
from tests.support.scripted_agent import timing


def sides_of(host, before=(), after=()):
    """Each side is a list of jobs, and a job may be given as its cases."""
    found = Sides(Subject(host=host, runtime="old"), Subject(host=host, runtime="new"))
    for own, given in ((found.before_jobs, before), (found.after_jobs, after)):
        own.extend(each if isinstance(each, Job) else job(each) for each in given)
    return found


def job(cases, **fields):
    return Job(**{"id": "0123456789", "state": JOB_STATE_FINISHED, "cases": cases, **fields})


def qualified(seed, *, series=100, hosts=2, noise=0.02, spikes=0.05, loss=0.0):
    """Return the qualification and the most rounds that a host took. One series has the loss."""
    draw, limit = random.Random(seed), slowdowns.DEFAULT_LIMIT

    def timed(name, share):
        spike = draw.uniform(0.05, 0.4) if draw.random() < spikes else 0
        return timing(name, 1e12 * share * (1 - spike) * max(draw.gauss(1, noise), 0.01))

    every = [sides_of(f"halo-{number}") for number in range(hosts)]
    for sides in every:
        names = [f"matmul/fp16/{number}" for number in range(series)]
        while names and len(sides.after_jobs) < DEFAULT_ROUNDS:
            sides.before_jobs.append(job([timed(name, 1) for name in names]))
            shares = ((name, 1 - loss * name.endswith("/0")) for name in names)
            sides.after_jobs.append(job([timed(*each) for each in shares]))
            names = [each.case_id for each in qualification.unsettled(sides, limit)]
    return qualification.judge(every, limit), max(len(each.after_jobs) for each in every)
