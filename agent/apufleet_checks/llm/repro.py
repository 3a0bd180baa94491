"""Takes the place of `llm`: its one case writes the failing model, and a shell script for it."""

# The script keeps its own lines.
# ruff: noqa: E501

import json
import shlex
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from apufleet_checks.cases import Case, Plan, Skip, Trial
from apufleet_checks.llm import check, llama_cpp, models, own_server
from apufleet_checks.llm.check import SETUPS
from apufleet_checks.llm.models import MODELS
from apufleet_checks.variables import SETTABLE

_MISSING = 2
_SCRIPT = r"""#!/bin/sh
# llama-server against float64, on a small {model} model with random weights.
# A grammar forces each answer, and expected-N.txt has the right log-probability of every token
# at each place in it. Needs curl and awk. Exits with 1 if the server is wrong, crashes or hangs.
server=${{LLAMA_SERVER:-{server}}} port=${{PORT:-8099}}
for program in "$server" curl awk; do
    command -v "$program" >/dev/null || {{ echo "There is no $program."; exit 2; }}
done
server=$(realpath -s "$(command -v "$server")")
cd "$(dirname "$0")" || exit 2
{variables}"$server" -m model.gguf --port "$port" \
    {flags} >server.log 2>&1 &
pid=$!
end() {{ for each in $(cat /proc/"$1"/task/*/children); do end "$each"; done; kill -9 "$1"; }}
trap 'end $pid 2>/dev/null' EXIT
trap 'exit 2' INT TERM
ask() {{ curl -sf --noproxy '*' --max-time {patience} "$@"; }}
for _ in $(seq {patience}0); do
    ask "http://127.0.0.1:$port/props" | grep -q model.gguf && break
    if ! kill -0 $pid 2>/dev/null; then
        wait $pid; status=$?; tail server.log
        [ $status -gt 128 ] && exit 1
        echo "The server did not start."; exit 2
    fi
    sleep 0.1
done

# The error at each place is in standard deviations of the right log-probabilities.
compare() {{
    sed 's/{{"id"/\n"id"/g' "answer-$1.json" | awk -F '[:,}}]' '
        NR == FNR {{ count = split($0, row, " "); for (t in row) want[NR, t - 1] = row[t]; places++; next }}
        /"top_logprobs"/ {{ at++; next }}
        at && /^"id"/ {{
            for (i = 1; i < NF; i++) if ($i == "\"logprob\"") got = $(i + 1)
            right = want[at, $2]; off = got ~ /^-?[0-9]/ ? got - right : 1e9; seen[at]++
            a[at] += off; aa[at] += off ^ 2; b[at] += right; bb[at] += right ^ 2
            shift[at] += off * exp(right)
        }}
        END {{
            for (p = 1; p <= places; p++) {{
                spread = count * aa[p] - a[p] ^ 2 + (count * shift[p]) ^ 2
                error = seen[p] == count ? sqrt(spread / (count * bb[p] - b[p] ^ 2)) : 1e9
                if (error > worst) worst = error
                high += error > {median}
            }}
            printf "Worst error %.3g (limit {worst}); %d of %d over {median}.\n", worst, high, places
            exit worst > {worst} || 2 * high > places
        }}' "expected-$1.txt" -
}}

for together in {rounds}; do
    asking=
    for n in $together; do
        ask -d "@request-$n.json" "http://127.0.0.1:$port/completion" >"answer-$n.json" &
        asking="$asking $!"
    done
    for each in $asking; do wait "$each" || {{ echo "No answer came."; tail server.log; exit 1; }}; done
    for n in $together; do compare "$n" || exit 1; done
done
"""


def cases(plan: Plan) -> Iterator[Case]:
    assert plan.repro
    yield Case(plan.repro.case, _make, brief=True)


def _make(trial: Trial) -> None:
    assert trial.plan.repro
    model, _, setup = trial.plan.repro.case.partition("/")
    if trial.plan.repro.module != check.__name__ or setup not in SETUPS:
        raise Skip("of llama.cpp's failures, only those of a case of `llm` get a script")
    build, directory = llama_cpp.of(trial), Path(trial.plan.repro.directory)
    trial.details["script"] = script = _write(directory, model, setup, trial)
    trial.message = f"llama-server fails on the model {model}, with {trial.details['flags']}"
    # In a copy, where the programs can see it and may leave their answers.
    copy = Path(tempfile.mkdtemp(dir=build.scratch), "repro")
    shutil.copytree(directory, copy)
    for folder in (copy.parent, copy):
        shutil.copymode(build.scratch, folder)
    (copy / "repro.sh").write_text(script, encoding="utf-8")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with build.running(["env", f"PORT={port}", "sh", copy / "repro.sh"], trial.beat) as (run, _):
        # The script has time limits of its own.
        while not run.has_ended(0.1):
            trial.beat()
        status, said = run.status(), run.out.strip().rpartition("\n")[2]
    if status == _MISSING:
        trial.warnings.append(f"{trial.message}; the script could not be run: {said}")
    elif status != 1:
        problem = f"the script does not reproduce it: it exited with {status}"
        trial.warnings.append(f"{trial.message}; {problem}")


def _write(directory: Path, name: str, setup_name: str, trial: Trial) -> str:
    """Write the files that the script reads, and return the script."""
    model, setup, build = MODELS[name], SETUPS[setup_name], llama_cpp.of(trial)
    models.write(model, directory / "model.gguf")
    chosen, flags, limits = check.task_of(model, setup)
    rounds = [[chosen.index(it) for it in each] for each in check.requests(chosen, setup, trial)]
    for number in {number for each in rounds for number in each}:
        text = chosen[number]
        request = own_server.request(text.prompt, text.forced_text, len(models.TOKENS))
        (directory / f"request-{number}.json").write_text(json.dumps(request))
        rows = (" ".join(f"{value:.4f}" for value in row) for row in text.expected)
        (directory / f"expected-{number}.txt").write_text("\n".join(rows) + "\n")
    trial.details["flags"] = " ".join(map(str, flags))
    known = {each.name for each in SETTABLE} & trial.plan.variables.keys()
    exports = (f"export {key}={shlex.quote(trial.plan.variables[key])}\n" for key in sorted(known))
    return _SCRIPT.format(
        model=name,
        server=shlex.quote(build.path("llama-server")),
        variables="".join(exports),
        flags=shlex.join(map(str, [*own_server.flags_for(llama_cpp.device_of(trial)), *flags])),
        patience=max(round(trial.plan.stall_limit), 1),
        rounds=" ".join(shlex.quote(" ".join(map(str, each))) for each in rounds),
        median=limits.median,
        worst=limits.worst,
    )
