"""The reader of an owner's model, against files from the `gguf` package."""

import os
import random

import gguf
import numpy as np
import pytest

from apufleet_checks.llm.gguf import BLOCKS, bytes_per_token, file_bytes
from apufleet_checks.llm.models import MODELS, SPEED_MODELS, write

# The bytes of a matrix, unless its shape is given.
MATRIX = 4 * 32 * 32


def save(path, names, settings=(), **options):
    writer = gguf.GGUFWriter(path, "arch", **options)
    writer.add_token_list(["a", "b"])
    for key, value in {"block_count": 2, **dict(settings)}.items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"arch.{key}", value)
    for name in names.split():
        shape = (8, 32, 32) if "exps" in name else (32, 32)
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_block_sizes_are_ggmls():
    assert BLOCKS.items() <= gguf.GGML_QUANT_SIZES.items()


@pytest.mark.parametrize("name", ["dense-q6_k", "moe-mxfp4"])
def test_our_own_models(tmp_path, name):
    write(MODELS[name], path := tmp_path / "m.gguf")
    read = sum(
        tensor.n_bytes // (4 if "exps" in tensor.name else 1)
        for tensor in gguf.GGUFReader(path).tensors
        if tensor.name != "token_embd.weight"
    )
    assert 0.99 * read < bytes_per_token(path) <= read
    assert file_bytes(path) == path.stat().st_size


def test_the_7b_model_has_llama_2s_size_and_takes_no_disk(tmp_path):
    write(SPEED_MODELS["llama-7b"], path := tmp_path / "m.gguf")
    assert round(file_bytes(path) / 2**30, 2) == 3.56
    assert round(bytes_per_token(path) / 1e9, 3) == 3.751
    assert path.stat().st_blocks * 512 < 8e6


EXPERTS = {"expert_count": 8, "expert_used_count": 2}


@pytest.mark.parametrize(
    ("names", "settings", "matrices"),
    [
        ("token_embd output blk.0.attn_q", {}, 2),
        ("token_embd blk.0.attn_q", {}, 2),
        ("output per_layer_token_embd position_embd v.blk.0.attn_q blk.0.ffn_gate_tid2eid", {}, 1),
        ("blk.0.ffn_up blk.1.ffn_up blk.1.nextn.eh_proj", {"nextn_predict_layers": 1}, 1),
        ("blk.0.ffn_up_exps blk.0.ffn_up_shexp", EXPERTS, 3),
        ("blk.0.ffn_up_exps", {**EXPERTS, "expert_used_count": [4, 1]}, 1),
        ("blk.0.ffn_up_exps output", {}, 1),
        (" ".join(f"blk.0.ffn_up.{expert}" for expert in range(8)), EXPERTS, 2),
        ("blk.0.attn_k blk.1.attn_k blk.1.attn_q", {"attention.shared_kv_layers": 1}, 2),
        ("blk.0.attn_kv_b blk.0.attn_k_b blk.0.attn_v_b", {}, 2),
    ],
)
def test_only_what_is_surely_read_counts(tmp_path, names, settings, matrices):
    assert bytes_per_token(save(tmp_path / "m.gguf", names, settings)) == matrices * MATRIX


def test_an_unknown_type_is_measured_by_its_room(tmp_path, monkeypatch):
    path = save(tmp_path / "m.gguf", "output token_embd")
    monkeypatch.delitem(BLOCKS, 0)
    assert 0.99 * MATRIX < bytes_per_token(path) <= MATRIX


def test_any_part_of_a_split_model_stands_for_all(tmp_path):
    save(tmp_path / "m.gguf", "token_embd blk.0.attn_q blk.1.attn_q output", split_max_tensors=2)
    first, second = sorted(tmp_path.iterdir())
    for part in (first, second):
        assert bytes_per_token(part) == 3 * MATRIX
        assert file_bytes(part) == first.stat().st_size + second.stat().st_size
    renamed = second.rename(tmp_path / "other.gguf")
    with pytest.raises(ValueError, match=r"00002-of-00002\.gguf cannot be read: No such file"):
        file_bytes(first)
    with pytest.raises(ValueError, match="is one of 2 parts"):
        file_bytes(renamed)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "is not a GGUF file"),
        (lambda data: b"version https://git-lfs", "is not a GGUF file"),
        (lambda data: data[:4] + b"\1" + data[5:], "has GGUF version 1"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "has a damaged header"),
        (lambda data: data[:8] + bytes(16), "holds no model"),
        (lambda data: data[:60], "is cut short"),
        (lambda data: data[:-1], "is cut short"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, spoil, cause):
    path = save(tmp_path / "m.gguf", "output")
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=f"m.gguf {cause}"):
        bytes_per_token(path)


def test_a_folder_and_a_pipe_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(ValueError, match="is not a file"):
            file_bytes(path)


def test_a_damaged_header_raises_nothing_else(tmp_path):
    path = save(tmp_path / "m.gguf", "output blk.0.ffn_up_exps", EXPERTS)
    sound, draw = path.read_bytes(), random.Random(0)
    for place in range(gguf.GGUFReader(path).data_offset):
        path.write_bytes(sound[:place] + draw.randbytes(1) + sound[place + 1 :])
        try:
            read = bytes_per_token(path)
        except ValueError:
            continue
        assert 0 <= read <= len(sound)
