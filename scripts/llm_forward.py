"""The forward pass of the `llm` check's models in float64. It shares no code with llama.cpp's
kernels or with our writer: the `gguf` package decodes the settings and weights from the file.
"""

from pathlib import Path

import gguf
import numpy as np


class Network:
    """Subclasses can round `product`, `cached` and `head_product`, as a real back end does."""

    def __init__(self, path: Path) -> None:
        reader = gguf.GGUFReader(path)
        prefix = reader.fields["general.architecture"].contents() + "."
        self.settings = {
            key.removeprefix(prefix): field.contents()
            for key, field in reader.fields.items()
            if key.startswith(prefix)
        }
        self.tensors = {tensor.name.removesuffix(".weight"): tensor for tensor in reader.tensors}
        self.weights = {
            name: gguf.dequantize(tensor.data, tensor.tensor_type).astype(np.float64)
            for name, tensor in self.tensors.items()
        }
        self.is_mixture = "expert_count" in self.settings
        self.cache: dict[str, np.ndarray] = {}
        # Of the last run: for each layer, the router's logits by position and expert.
        self.router_logits: list[np.ndarray] = []

    def run(self, tokens: list[int], start: int = 0) -> np.ndarray:
        """The log-probabilities after each token. Earlier runs supply the `start` before them."""
        self.router_logits = []
        x = self.weights["token_embd"][tokens]
        feed_forward = self._mixture if self.is_mixture else self._gated
        for layer in range(self.settings["block_count"]):
            block = f"blk.{layer}."
            x = x + self._attention(block, self._norm(block + "attn_norm", x), start)
            x = x + feed_forward(block, self._norm(block + "ffn_norm", x))
        return np.log(softmax(self.product("output", self._norm("output_norm", x))))

    def score(self, prompt: list[int], forced: list[int]) -> np.ndarray:
        """The log-probabilities in the place of each forced token."""
        return self.run(prompt + forced[:-1])[-len(forced) :]

    def product(self, name: str, x: np.ndarray, expert: int | None = None) -> np.ndarray:
        return x @ self.matrix(name, expert).T

    def matrix(self, name: str, expert: int | None) -> np.ndarray:
        return self.weights[name] if expert is None else self.weights[name][expert]

    def cached(self, name: str, new: np.ndarray, start: int) -> np.ndarray:
        """Stores keys or values, by head and position, and returns all up to the new ones."""
        if start:
            new = np.concatenate([self.cache[name][:, :start], new], axis=1)
        self.cache[name] = new
        return new

    def head_product(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a @ b

    def _norm(self, name: str, x: np.ndarray) -> np.ndarray:
        epsilon = self.settings["attention.layer_norm_rms_epsilon"]
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * self.weights[name]

    def _attention(self, block: str, x: np.ndarray, start: int) -> np.ndarray:
        size, positions = self.settings["attention.key_length"], start + np.arange(len(x))
        q, k, v = (
            self.product(f"{block}attn_{part}", x).reshape(len(x), -1, size).swapaxes(0, 1)
            for part in "qkv"
        )
        if self.is_mixture:
            q, k = self._norm(block + "attn_q_norm", q), self._norm(block + "attn_k_norm", k)
        q, k = self._rope(q, positions), self._rope(k, positions)
        k, v = (
            self.cached(block + part, new, start).repeat(len(q) // len(new), axis=0)
            for part, new in (("k", k), ("v", v))
        )
        scores = self.head_product(q, k.swapaxes(1, 2)) / np.sqrt(size)
        scores[:, np.arange(k.shape[1]) > positions[:, None]] = -np.inf
        mixed = self.head_product(softmax(scores), v).swapaxes(0, 1).reshape(len(x), -1)
        return self.product(block + "attn_output", mixed)

    def _rope(self, x: np.ndarray, positions: np.ndarray) -> np.ndarray:
        half = x.shape[-1] // 2
        angles = np.outer(positions, self.settings["rope.freq_base"] ** (-np.arange(half) / half))
        # qwen3moe pairs the two halves of a head, and llama pairs neighbours.
        a, b = np.s_[:half, half:] if self.is_mixture else np.s_[0::2, 1::2]
        turned = np.empty_like(x)
        turned[..., a] = x[..., a] * np.cos(angles) - x[..., b] * np.sin(angles)
        turned[..., b] = x[..., a] * np.sin(angles) + x[..., b] * np.cos(angles)
        return turned

    def _gated(self, block: str, x: np.ndarray, expert: int | None = None) -> np.ndarray:
        suffix = "" if expert is None else "_exps"
        gate, up = (self.product(f"{block}ffn_{n}{suffix}", x, expert) for n in ("gate", "up"))
        return self.product(f"{block}ffn_down{suffix}", gate / (1 + np.exp(-gate)) * up, expert)

    def _mixture(self, block: str, x: np.ndarray) -> np.ndarray:
        logits = self.product(block + "ffn_gate_inp", x)
        self.router_logits.append(logits)
        shares = self.expert_shares(logits)
        total = np.zeros_like(x)
        for expert in np.flatnonzero(shares.any(axis=0)):
            rows = shares[:, expert] > 0
            total[rows] += shares[rows, expert, None] * self._gated(block, x[rows], expert)
        return total

    def expert_shares(self, logits: np.ndarray) -> np.ndarray:
        last = np.sort(logits)[..., -self.settings["expert_used_count"], None]
        return softmax(np.where(logits >= last, logits, -np.inf))


def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)
