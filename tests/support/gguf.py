"""Writes a small language model with meaningless weights, which llama.cpp and Ollama load."""

import hashlib
import math
import struct

_WIDTH, _HIDDEN, _HEADS = 512, 2048, 8
_SPECIAL = ["<unk>", "<s>", "</s>", "<0x0A>"]
# One character is one token.
_TOKENS = [*_SPECIAL, "\u2581", *map(chr, range(33, 127))]
# GGUF's numbers for the types of its values.
_TYPES = {int: (4, "<I"), float: (6, "<f"), bool: (7, "<?")}
_STRING, _ARRAY, _INT32 = 8, 9, 5
_ALIGNMENT = 32


def write_model(path, layers=8):
    """About 8 MB a layer."""
    tensors = {
        "token_embd": (_WIDTH, len(_TOKENS)),
        "output_norm": (_WIDTH,),
        "output": (_WIDTH, len(_TOKENS)),
    }
    layer = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (_WIDTH,)),
        **dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (_WIDTH, _WIDTH)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (_WIDTH, _HIDDEN)),
        "ffn_down": (_HIDDEN, _WIDTH),
    }
    tensors |= {f"blk.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    settings = {
        "general.architecture": "llama",
        "general.file_type": 1,
        "llama.block_count": layers,
        "llama.context_length": 8192,
        "llama.embedding_length": _WIDTH,
        "llama.feed_forward_length": _HIDDEN,
        "llama.attention.head_count": _HEADS,
        "llama.attention.head_count_kv": _HEADS,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": _TOKENS,
        "tokenizer.ggml.scores": [0.0] * len(_TOKENS),
        # Unknown, control, byte, and then ordinary ones.
        "tokenizer.ggml.token_type": [2, 3, 3, 6] + [1] * (len(_TOKENS) - len(_SPECIAL)),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.ggml.add_space_prefix": False,
    }
    head = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(settings))
    for key, value in settings.items():
        head += _plain(key) + _typed(value)
    data = bytearray()
    for name, shape in tensors.items():
        head += _plain(f"{name}.weight") + struct.pack(f"<I{len(shape)}Q", len(shape), *shape)
        # Matrices are F16, and norms F32. Every size is a multiple of the alignment.
        head += struct.pack("<IQ", len(shape) - 1, len(data))
        data += _weights(name, math.prod(shape)) if shape[1:] else _plain(1.0) * _WIDTH
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(head + bytes(-len(head) % _ALIGNMENT) + data)
    return path


def _weights(name, count):
    """Halves between 1/32 and 1/16, of either sign."""
    raw = bytearray(hashlib.shake_128(name.encode()).digest(2 * count))
    raw[1::2] = raw[1::2].translate(bytes(byte & 0x83 | 0x28 for byte in range(256)))
    return raw


def _plain(value):
    if isinstance(value, str):
        return struct.pack("<Q", len(value.encode())) + value.encode()
    return struct.pack(_TYPES[type(value)][1], value)


def _typed(value):
    if isinstance(value, list):
        item = {str: _STRING, int: _INT32, float: _TYPES[float][0]}[type(value[0])]
        return struct.pack("<IIQ", _ARRAY, item, len(value)) + b"".join(map(_plain, value))
    kind = _STRING if isinstance(value, str) else _TYPES[type(value)][0]
    return struct.pack("<I", kind) + _plain(value)
