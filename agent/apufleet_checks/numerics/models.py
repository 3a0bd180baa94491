"""Whole models: their gradients, a few steps of AdamW, autocast, and a GradScaler."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from apufleet_checks.cases import Case, Plan
from apufleet_checks.judging.inputs import Input
from apufleet_checks.judging.problems import Compute, Outputs, Problem
from apufleet_checks.judging.verdicts import in_each_dtype, in_one_dtype
from apufleet_checks.numerics import networks
from apufleet_checks.numerics.convolutions import FP32_ROUNDINGS
from apufleet_checks.numerics.networks import Network

_STEPS = 3
_OVERFLOWING_STEP = 1
_FIRST_SCALE = 32


def _problem(
    name: str, network: Network, compute: Compute, weights: Mapping[str, Input], backward: bool
) -> Problem:
    return Problem(
        name,
        {**network.data, **weights},
        compute,
        length=network.length,
        # Fused kernels round values that the reference does not show.
        half_roundings=2,
        fp32_roundings=FP32_ROUNDINGS if network.convolves else 8,
        backward=backward,
        # MIOpen may add each image's share of a filter's gradient in the half type.
        half_terms={
            result: network.data["x"].shape[0]
            for key, weight in weights.items()
            for result in (key, f"grad {key}", f"{key} momentum")
            if len(weight.shape) == 4
        },
    )


def gradients(name: str, network: Network) -> Problem:
    def compute(**tensors: Tensor) -> Tensor:
        return network.forward(tensors, tensors)

    return _problem(name, network, compute, network.weights, backward=True)


def _train(network: Network, mode: str, **tensors: Tensor) -> Outputs:
    """The weights stay in fp32, and `x` says which type to compute in.

    In float64 there is no autocast and no scaling, which makes the reference the control.
    """
    dtype, kind = tensors["x"].dtype, "cuda" if tensors["x"].is_cuda else "cpu"
    is_half = dtype.itemsize == 2
    weights = {name: tensors[name].clone().requires_grad_() for name in network.weights}
    # With a tiny epsilon, the first step would be the gradient's sign, which rounding can flip.
    optimizer = torch.optim.AdamW(weights.values(), 0.03, (0.8, 0.9), eps=0.5, weight_decay=1)
    scaler = torch.amp.GradScaler(kind, _FIRST_SCALE, enabled=is_half and mode == "scaled")
    for step in range(_STEPS + (mode == "scaled")):
        overflows = mode == "scaled" and step == _OVERFLOWING_STEP
        if overflows and not is_half:
            continue
        optimizer.zero_grad()
        if is_half and mode != "cast":
            with torch.autocast(kind, dtype):
                logits = network.forward(weights, tensors)
        else:
            logits = network.forward({key: w.to(dtype) for key, w in weights.items()}, tensors)
        wide = logits.to(torch.promote_types(dtype, torch.float32))
        loss = functional.cross_entropy(wide, tensors["target"], reduction="sum")
        scaler.scale(loss * 1e9 if overflows else loss).backward()
        scaler.step(optimizer)
        scaler.update()
    results = {name: weight.detach() for name, weight in weights.items()}
    results |= {f"{name} momentum": optimizer.state[w]["exp_avg"] for name, w in weights.items()}
    if mode == "scaled":
        # One overflow halves it once.
        scale = scaler.get_scale() if is_half else _FIRST_SCALE / 2
        results["loss scale"] = torch.full_like(tensors["target"][:1], int(scale))
    return results


def _training(name: str, network: Network, mode: str) -> Problem:
    masters = {
        key: dataclasses.replace(each, dtype=torch.float32) for key, each in network.weights.items()
    }
    compute = partial(_train, network, mode)
    return _problem(f"{name}, {_STEPS} AdamW steps, {mode}", network, compute, masters, False)


def sized_networks(plan: Plan) -> dict[str, Network]:
    return {
        "mlp": networks.mlp(*plan.sized((256, 512), (33, 32))),
        "cnn": networks.residual_cnn(*plan.sized((64, 64), (4, 32))),
        "transformer": networks.transformer(*plan.sized((130, 128), (17, 32))),
    }


def cases(plan: Plan) -> Iterator[Case]:
    models = sized_networks(plan)
    halves = [dtype for dtype in plan.params["dtypes"] if dtype != "fp32"]
    for name, network in models.items():
        yield from in_each_dtype(
            plan, name, [gradients(name, network)], brief=not network.convolves
        )
        yield from in_each_dtype(plan, f"{name}-adamw", [_training(name, network, "cast")])
        for dtype in halves:
            yield in_one_dtype(f"{name}-autocast", [_training(name, network, "autocast")], dtype)
    if "fp16" in halves:
        yield in_one_dtype("grad-scaler", [_training("mlp", models["mlp"], "scaled")], "fp16")
