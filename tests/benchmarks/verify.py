"""What `verify` costs a language model that generates 200 tokens."""

import re
from statistics import median

from tests.support import hub

PAIRS = 3


def run(fleet, report):
    def seconds(output):
        return float(re.search(r"seconds ([\d.]+)", output)[1])

    program, pairs = ("generate_long", "float32"), []
    for _ in range(PAIRS):
        job, output = hub.verified(*program)
        assert job["verdict"] == "VERDICT_PASS", job["reason"]
        pairs.append((seconds(output), seconds(hub.plainly(*program))))
    report.add("200 tokens without it", median(plain for _, plain in pairs), "s")
    report.add("with it, over that", median(own / plain for own, plain in pairs), "x", at_most=5)
