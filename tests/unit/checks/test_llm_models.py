"""The `llm` check's models and judge, with the reference's forward pass in a server's place."""

import hashlib
import math

import gguf
import numpy as np
import pytest

from apufleet_checks.llm.judge import TOP, Limits, complaint, errors, limits_for
from apufleet_checks.llm.models import FIRST_PLAIN, MODELS, TOKENS, write
from apufleet_checks.llm.references import SHA256, TEXTS
from apufleet_checks.llm.texts import long_text, texts
from scripts.llm_forward import Network
from scripts.llm_references import PROMPT, is_current
from tests.support.llm_rounding import Rounded

DAMAGED = ["dense-f16", "dense-q4_k", "moe-f16", "moe-q4_k"]
(TEXT,) = texts(MODELS["dense-q8_0"])


@pytest.fixture
def path(tmp_path, name):
    write(MODELS[name], tmp_path / "m.gguf")
    return tmp_path / "m.gguf"


def answer(rows, top=None):
    """As a server gives it."""
    return [{int(t): float(row[t]) for t in np.argsort(row)[::-1][:top]} for row in rows]


def verdict(name, network, prompt=None, top=None):
    text = texts(MODELS[name])[0]
    got = answer(network.score(prompt or text.prompt, text.forced), top)
    return complaint(errors(got, text.expected), limits_for(MODELS[name], coarse_cache=False))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_has_the_bytes_that_its_reference_was_made_from(name, path):
    assert hashlib.sha256(path.read_bytes()).hexdigest() == SHA256[name]


@pytest.mark.parametrize("name", ["dense-f16"])
def test_tokens_are_the_files_and_do_not_merge(path):
    stored = gguf.GGUFReader(path).fields["tokenizer.ggml.tokens"].contents()
    assert tuple(stored[FIRST_PLAIN:]) == TOKENS[FIRST_PLAIN:]
    assert len(set(TOKENS)) == 128
    assert not any(len(token) == 2 for token in TOKENS)


def test_texts_differ_and_suit_a_grammar_and_a_tokenizer():
    every = [text for model in MODELS.values() for text in texts(model)]
    every.append(long_text(MODELS["dense-f16"]))
    assert len({text.forced_text for text in every}) == len(every) == len(MODELS) + 3 * 3 + 1
    for text in every:
        assert text.forced_text.isalpha()
        assert len(text.prompt_text) == len(text.prompt)
        assert not any(token in text.prompt_text for token in TOKENS if len(token) > 1)
        assert np.exp(text.expected).sum(axis=1) == pytest.approx([1] * 32, abs=1e-3)


@pytest.mark.parametrize("name", ["dense-q8_0"])
def test_a_reference_that_has_drifted_is_noticed(name, path):
    network = Network(path)
    assert is_current(network, TEXTS[name], [PROMPT])
    network.weights["output"] *= 1 + 1e-9
    assert is_current(network, TEXTS[name], [PROMPT])
    network.weights["output"] *= 1.001
    assert not is_current(network, TEXTS[name], [PROMPT])


@pytest.mark.parametrize(
    ("name", "coarse_cache"),
    [(name, False) for name in MODELS if name != "wide-q4_k"] + [(name, True) for name in DAMAGED],
)
def test_honest_rounding_passes_with_room_to_spare(name, path, coarse_cache):
    text, limits = texts(MODELS[name])[0], limits_for(MODELS[name], coarse_cache)
    rows = Rounded(path, coarse_cache=coarse_cache).score(text.prompt, text.forced)
    tighter = Limits(limits.median / 2, limits.worst / 2)
    for top in (None, TOP):
        assert not complaint(errors(answer(rows, top), text.expected), tighter)


@pytest.mark.parametrize("name", DAMAGED)
@pytest.mark.parametrize(
    "wrong", [{"rope.freq_base": 11000}, {"attention.layer_norm_rms_epsilon": 1e-5}], ids=str
)
def test_a_wrong_setting_fails(name, path, wrong):
    network = Network(path)
    assert not verdict(name, network)
    network.settings |= wrong
    assert verdict(name, network)
    assert verdict(name, network, top=TOP)


@pytest.mark.parametrize("name", ["moe-f16", "moe-q4_k", "moe-mxfp4"])
@pytest.mark.parametrize("used", [1, 3])
def test_a_wrong_number_of_experts_fails(name, path, used):
    network = Network(path)
    network.settings["expert_used_count"] = used
    assert verdict(name, network)


@pytest.mark.parametrize("name", DAMAGED)
def test_any_stale_micro_batch_fails(name, path):
    network = Network(path)
    for start in range(0, PROMPT, 32):
        prompt = texts(MODELS[name])[0].prompt
        prompt[start : start + 32] = TEXT.prompt[start : start + 32]
        assert verdict(name, network, prompt)


@pytest.mark.parametrize(
    ("name", "share"), [("dense-f16", 64), ("dense-q4_k", 16), ("moe-f16", 32), ("moe-q4_k", 8)]
)
def test_zeroed_rows_fail_in_any_matrix_and_any_expert(name, path, share):
    network = Network(path)
    for key, weights in network.weights.items():
        if not key.startswith("blk") or weights.ndim == 1 or key.endswith("gate_inp"):
            continue
        for index, matrix in enumerate(weights if weights.ndim == 3 else [weights]):
            rows = matrix[: len(matrix) // share]
            sound, rows[:] = rows.copy(), 0
            assert verdict(name, network), (key, index)
            rows[:] = sound


@pytest.mark.parametrize("top", [None, TOP])
@pytest.mark.parametrize("shift", [-0.3, 0.3])
def test_a_shift_of_one_position_fails(top, shift):
    rows = np.array(TEXT.expected)
    rows[6] += shift
    said = complaint(errors(answer(rows, top), TEXT.expected), Limits(0.05, 0.1))
    assert "at token 7 of 32 (limit 0.1)" in said


@pytest.mark.parametrize("top", [None, TOP])
@pytest.mark.parametrize("value", [None, math.nan, math.inf, -math.inf, "1", "absent", "replaced"])
def test_an_unusable_value_is_an_infinite_error(top, value):
    got = answer(TEXT.expected, top)
    likeliest = next(iter(got[2]))
    got[2][likeliest] = value
    if value in ("absent", "replaced"):
        del got[2][likeliest]
    if value == "replaced":
        got[2][0] = min(got[2].values())
    found = errors(got, TEXT.expected)
    assert found == [0, 0, math.inf, *[0] * 29]
    assert "at 1 of 32 tokens, first at token 3" in complaint(found, Limits(1, 1))


def test_an_answer_of_the_wrong_length_fails():
    got = answer(TEXT.expected)
    assert errors(got[:-1], TEXT.expected)[-1] == math.inf
    assert errors(got, TEXT.expected[:-1])[-1] == math.inf
    assert complaint([], Limits(1, 1))


def test_a_complaint_gives_both_figures_and_both_limits():
    assert complaint([0.01, 0.02, 0.05], Limits(0.02, 0.05)) == ""
    assert complaint([0.03, 0.04, 0.03], Limits(0.02, 0.05)) == (
        "log-probabilities are off by a median of 0.03 (limit 0.02), "
        "and by 0.04 at token 2 of 3 (limit 0.05)"
    )
