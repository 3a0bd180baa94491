"""Language models with seeded, meaningless weights, which llama.cpp and Ollama load.

After a change to `MODELS` or to their bytes, `make generate` renews the references.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from apufleet_checks.llm.gguf import Tensor, size_of, write_file
from apufleet_checks.llm.weights import KINDS, random_weights

# The text of each token, by id. A character is a token: no two make a longer one, so nothing
# merges. All is ASCII, which every tokenizer returns unchanged.
TOKENS = (
    *("<unk>", "<s>", "</s>", "\n", " "),
    *map(chr, range(33, 127)),
    *(f"[{number}]" for number in range(29)),
)
# The tokens before this one are spelled differently from server to server, or end an answer.
# Their logits are always 0, which keeps them out of the likeliest twenty.
FIRST_PLAIN = 5


@dataclass(frozen=True)
class Model:
    name: str
    kind: str  # Of the layers' matrices.
    layers: int = 2
    width: int = 256
    hidden: int = 512  # The width of the feed-forward network, or of one expert.
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    experts: int = 0
    experts_used: int = 0
    vocabulary: int = len(TOKENS)
    context: int = 8192
    embedding_kind: str = "f16"
    output_kind: str = "f16"
    # The layers are all zeros, and take no disk and no time to write.
    sparse: bool = False

    @property
    def quantized(self) -> bool:
        return self.kind != "f16"


def _family(name: str, kinds: str, **shape: Any) -> list[Model]:
    return [Model(f"{name}-{kind}", kind, **shape) for kind in kinds.split()]


MODELS = {
    model.name: model
    for model in (
        *_family("dense", "f16 q8_0 q4_0 q4_k q6_k mxfp4"),
        *_family("moe", "f16 q4_k mxfp4", hidden=256, experts=8, experts_used=2),
        # Back ends choose other kernels for long rows, and for many heads to a KV head.
        *_family("wide", "f16 q4_k", width=2048, hidden=768, heads=8, kv_heads=1),
        *_family("head128", "f16", head_size=128),
    )
}

_LLAMA_7B = Model(
    "llama-7b",
    "q4_0",
    layers=32,
    width=4096,
    hidden=11008,
    heads=32,
    kv_heads=32,
    head_size=128,
    vocabulary=32000,
    context=4096,
    embedding_kind="q4_0",
    output_kind="q6_k",
    sparse=True,
)
SPEED_MODELS = {
    "llama-7b": _LLAMA_7B,
    "small": replace(
        _LLAMA_7B,
        name="small",
        layers=3,
        width=1024,
        hidden=2816,
        heads=8,
        kv_heads=8,
        vocabulary=512,
    ),
}

# A matrix's weights have a deviation of its gain over the root of its inputs. These gains let
# damage to any matrix stand out about equally from rounding.
_GAINS = {
    "attn_q": 1.5,
    "attn_k": 1.5,
    "attn_output": 0.8,
    "ffn_down": 0.6,
    "ffn_down_exps": 1.2,
    "output": 2,
}
# The means of the norms' weights, where they are not 1.
_NORMS = {"attn_q_norm": 1.4, "attn_k_norm": 1.4}
# Far above the usual 1e-5, which would vanish beside activations near 1, right or wrong.
_EPSILON = 0.25
# llama.cpp's numbers for what a file mostly holds.
_FILE_TYPES = {"f16": 1, "q4_0": 2, "q8_0": 7, "q4_k": 14, "q6_k": 18, "mxfp4": 38}


def write(model: Model, path: str | Path) -> None:
    tensors = [_embeddings(model), _weights(model, "output_norm", (model.width,)), _output(model)]
    for layer in range(model.layers):
        for part, shape in _layer(model).items():
            tensor = _weights(model, f"blk.{layer}.{part}", shape)
            tensors.append(replace(tensor, content=bytes) if model.sparse else tensor)
    write_file(path, _settings(model) | _tokenizer(model), tensors)


def _layer(model: Model) -> dict[str, tuple[int, ...]]:
    width, hidden, experts = model.width, model.hidden, model.experts
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    attention: dict[str, tuple[int, ...]] = {
        "attn_norm": (width,),
        "attn_q": (width, queries),
        "attn_k": (width, keys),
        "attn_v": (width, keys),
        "attn_output": (queries, width),
        "ffn_norm": (width,),
    }
    network = {"ffn_gate": (width, hidden), "ffn_up": (width, hidden), "ffn_down": (hidden, width)}
    if not experts:
        return {**attention, **network}
    return {
        **attention,
        "attn_q_norm": (model.head_size,),
        "attn_k_norm": (model.head_size,),
        "ffn_gate_inp": (width, experts),
        **{f"{part}_exps": (*shape, experts) for part, shape in network.items()},
    }


def _weights(model: Model, name: str, shape: tuple[int, ...]) -> Tensor:
    part, seed = name.rpartition(".")[2], f"{model.name} {name}"
    kind = "f32" if len(shape) == 1 or part == "ffn_gate_inp" else model.kind
    if len(shape) == 1:
        deviation, mean = 0.1, _NORMS.get(part, 1)
    else:
        deviation, mean = _GAINS.get(part, 1) / math.sqrt(shape[0]), 0
    return Tensor(
        f"{name}.weight",
        KINDS[kind],
        shape,
        lambda: random_weights(seed, kind, math.prod(shape), deviation, mean),
    )


def _embeddings(model: Model) -> Tensor:
    return _token_rows(model, "token_embd", model.embedding_kind, 1, first=0)


def _output(model: Model) -> Tensor:
    deviation = _GAINS["output"] / math.sqrt(model.width)
    return _token_rows(model, "output", model.output_kind, deviation, first=FIRST_PLAIN)


def _token_rows(model: Model, name: str, kind: str, deviation: float, first: int) -> Tensor:
    """A row for each token: random from `first` to the end of `TOKENS`, and otherwise zero."""
    zeros = bytes(size_of(KINDS[kind], first * model.width))
    count = (len(TOKENS) - first) * model.width
    return Tensor(
        f"{name}.weight",
        KINDS[kind],
        (model.width, model.vocabulary),
        lambda: zeros + random_weights(f"{model.name} {name}", kind, count, deviation),
    )


def _settings(model: Model) -> dict[str, object]:
    architecture = "qwen3moe" if model.experts else "llama"
    shape = {
        "block_count": model.layers,
        "context_length": model.context,
        "embedding_length": model.width,
        "feed_forward_length": model.hidden,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.key_length": model.head_size,
        "attention.value_length": model.head_size,
        "attention.layer_norm_rms_epsilon": _EPSILON,
        "rope.dimension_count": model.head_size,
        "rope.freq_base": 10000.0,
    }
    if model.experts:
        shape["expert_count"] = model.experts
        shape["expert_used_count"] = model.experts_used
        shape["expert_feed_forward_length"] = model.hidden
    return {
        "general.architecture": architecture,
        "general.name": f"apufleet {model.name}",
        "general.file_type": _FILE_TYPES[model.kind],
        **{f"{architecture}.{key}": value for key, value in shape.items()},
    }


def _tokenizer(model: Model) -> dict[str, object]:
    normal, unknown, control, byte = 1, 2, 3, 6
    types = {"<unk>": unknown, "<s>": control, "</s>": control, "<0x0A>": byte, "\u2581": normal}
    types |= dict.fromkeys(TOKENS[FIRST_PLAIN:], normal)
    # A larger vocabulary has every byte, so that it can spell any prompt.
    types |= {f"<0x{value:02X}>": byte for value in range(256)}
    types |= {f"[{number}]": normal for number in range(model.vocabulary)}
    tokens = list(types)[: model.vocabulary]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [0.0] * len(tokens),
        "tokenizer.ggml.token_type": [types[token] for token in tokens],
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.ggml.add_space_prefix": False,
    }
