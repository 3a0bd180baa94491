"""Programs as users write them: `programs.py NAME TYPE [FAULT]`. Each prints its result."""

import hashlib
import sys
import time
from pathlib import Path

import torch
import transformers
from torch.utils import _python_dispatch


def generate(dtype, tokens=40):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    prompts = ["Write a long story about a lighthouse keeper and her cat.", "Why?"]
    inputs = tokenizer(prompts[: 1 + (tokens < 100)], return_tensors="pt", padding=True)
    began = time.perf_counter()
    found = model.generate(**inputs, do_sample=True, min_new_tokens=tokens, max_new_tokens=tokens)
    print("seconds", time.perf_counter() - began, file=sys.stderr)
    return [found]


def generate_long(dtype):
    return generate(dtype, 200)


def train(dtype):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
    images = torch.nn.functional.interpolate(torch.randn(4, 3, 12, 12), size=96, mode="bicubic")
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        loss = model(images, labels=torch.arange(4)).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return [loss, *model.parameters()]


def transcribe(dtype):
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=dtype)
    times = torch.arange(48_000) / 16_000
    sound = (2000 * times * (1 + times)).sin() * (9 * times).sin() + torch.randn(48_000) / 50
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    features = extractor(sound.numpy(), sampling_rate=16_000, return_tensors="pt").input_features
    with torch.inference_mode():
        found = model.generate(features.to(dtype), max_new_tokens=12)
        return [found, model.get_encoder()(features.to(dtype)).last_hidden_state]


def plant(fault=None):
    """Beneath any mode that is watching, where a bad kernel would be."""
    if fault:
        sys.path.append(str(Path(__file__).parents[2]))
        from tests.support.fault_table import FAULTS

        watching = _python_dispatch._pop_mode()
        _python_dispatch._push_mode(FAULTS[fault][1]())
        _python_dispatch._push_mode(watching)


if __name__ == "__main__":
    torch.manual_seed(0)
    plant(*sys.argv[3:])
    results = globals()[sys.argv[1]](getattr(torch, sys.argv[2]))
    digest = hashlib.sha256()
    for tensor in [*results, torch.get_rng_state()]:
        digest.update(tensor.detach().double().numpy().tobytes())
    print("digest", digest.hexdigest())
