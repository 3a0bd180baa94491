"""What is read from the output of llama.cpp and Ollama."""

import pytest

from apufleet_checks.cases import Failure, Plan, Untestable
from apufleet_checks.llm import llama_cpp, own_server
from apufleet_checks.llm.programs import Program
from apufleet_checks.llm.servers import ollama
from apufleet_checks.llm.servers.endpoint import Refused


def test_the_gpus_buffer_is_found_in_a_log_that_holds_whole_answers():
    # A search that starts again at each letter of this word would take hours.
    log = "x" * 2_000_000 + "\nload_tensors:  CPU_Mapped model buffer size =  3.00 MiB\n"
    with pytest.raises(Untestable, match="3 MiB in CPU_Mapped"):
        own_server.require_on(llama_cpp.Device("gpu:0", "Vulkan0"), log)


@pytest.mark.parametrize(
    ("line", "counts"),
    [("srv  log_server_r: request: GET /props 127.0.0.1 503", False), ("load_tensors: ..", True)],
)
def test_our_own_polls_are_no_progress(tmp_path, line, counts):
    program = Program([], tmp_path, ["sh", "-c", f"echo '{line}' >&2"], {})
    assert program.has_ended(60)
    program.kill()
    assert [program.has_written(), program.has_written()] == [counts, False]


@pytest.mark.parametrize(
    ("variables", "has_gpu", "wanted"),
    [
        ({}, False, False),
        ({"GGML_VK_VISIBLE_DEVICES": "0"}, False, True),
        ({"GGML_VK_VISIBLE_DEVICES": "0"}, True, False),
        ({"VK_DRIVER_FILES": "/icd/lvp_icd.json"}, True, True),
        ({"VK_ICD_FILENAMES": "/icd/radeon_icd.json:/icd/lvp_icd.json"}, True, False),
    ],
)
def test_a_software_vulkan_never_stands_in_for_a_dead_gpu(variables, has_gpu, wanted):
    plan = Plan({}, True, 1, host={"chips": {}, "has_gpu": has_gpu}, variables=variables)
    assert llama_cpp._wants_software(plan) == wanted


@pytest.mark.parametrize(
    ("said", "kind"),
    [
        ("llama runner process has terminated: exit status 2", Failure),
        ("llama-server process has terminated: signal: aborted", Failure),
        ("llama-server process no longer running", Failure),
        ("llama-server process has terminated: signal: killed", Untestable),
    ],
)
def test_ollamas_words_for_a_crash(said, kind):
    assert type(ollama._meaning(Refused("/api/generate", 500, said))) is kind
