"""Chooses the texts of the `llm` check, and says when one is unfit."""

import random
import string

import numpy as np

from apufleet_checks.llm.judge import TOP
from apufleet_checks.llm.models import FIRST_PLAIN, TOKENS
from scripts.llm_forward import Network

FORCED = 32
# Letters need no escape in a grammar.
LETTERS = [TOKENS.index(letter) for letter in string.ascii_letters]
# Without white space, the two that begin longer tokens, and two that a literal would escape.
CHARACTERS = [n for n, text in enumerate(TOKENS) if len(text) == 1 and text not in '\n <["\\']
# Between the logits of the last expert chosen and the first left out. Rounding flips a nearer
# tie, and the position then looks damaged.
ROUTER_GAP = 0.2
# Each expert has at least this share of its layer's mix at some scored position.
LEADING_SHARE = 0.5
# In log-probability, between the twentieth token and those that servers spell differently.
CLEARANCE = 0.5


def choose(network: Network, seed: str, length: int) -> tuple[list[int], list[int]]:
    """A prompt of that length, and the tokens to force after it."""
    draw = random.Random(seed)
    for _ in range(8):
        alphabets = [CHARACTERS] * length + [LETTERS] * FORCED
        if network.is_mixture:
            tokens = _clear_of_ties(network, draw, alphabets)
        else:
            tokens = [draw.choice(alphabet) for alphabet in alphabets]
        prompt, forced = tokens[:length], tokens[length:]
        if not (reason := flaw(network, network.score(prompt, forced))):
            return prompt, forced
    raise RuntimeError(f"found no text for {seed}: {reason}")


def flaw(network: Network, expected: np.ndarray) -> str:
    """Why the text that the network has just scored is unfit, or nothing."""
    if (np.sort(expected)[:, -TOP] - expected[:, :FIRST_PLAIN].max(axis=1)).min() < CLEARANCE:
        return "a special token is nearly among the likeliest"
    if network.is_mixture and _gap(network) < ROUTER_GAP:
        return "two experts nearly tie"
    if network.is_mixture and _shares(network)[:, -FORCED:].max(axis=1).min() < LEADING_SHARE:
        return "an expert leads at no scored position"
    return ""


def _clear_of_ties(network: Network, draw: random.Random, alphabets: list[list[int]]) -> list[int]:
    tokens: list[int] = []
    # By layer and expert, the largest share at a scored position so far.
    best = np.zeros((network.settings["block_count"], network.settings["expert_count"]))
    for position, alphabet in enumerate(alphabets):
        scored = position >= len(alphabets) - FORCED - 1
        options = {}
        for token in draw.sample(alphabet, len(alphabet)):
            network.run([token], position)
            if _gap(network) >= ROUTER_GAP and token not in tokens[-4:]:
                options[token] = np.maximum(best, _shares(network)[:, 0]) if scored else best
                if not scored:
                    break
        # The root favours the experts that have had the least.
        token = max(options, key=lambda each: np.sqrt(options[each]).sum(), default=alphabet[0])
        best = options.get(token, best)
        network.run([token], position)
        tokens.append(token)
    return tokens


def _gap(network: Network) -> float:
    ranked, used = np.sort(network.router_logits), network.settings["expert_used_count"]
    return (ranked[..., -used] - ranked[..., -used - 1]).min()


def _shares(network: Network) -> np.ndarray:
    """By layer, position and expert."""
    return network.expert_shares(np.array(network.router_logits))
