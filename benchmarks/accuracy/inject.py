#!/usr/bin/env python3
"""Plant a fault at a random op, phase and step of real architectures, and ask for its origin.

The right answer comes from the planting, which follows the model with hooks of its own. A trial
counts only if the fault did harm; one that did none must give no incident.
"""

import argparse
import copy
import logging
import math
import random
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import nancheck

BATCH, CLASSES, WIDTH = 4, 20, 16
PHASES = ["forward"] * 4 + ["backward"] * 3 + ["input", "state", "loss", "clip", "optimizer"]


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU())
        self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2, batch_first=True, dropout=0.1)
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.lstm(self.project(x))
        weights = (states @ states[:, -1, :, None]).softmax(1)
        return self.head(self.norm((weights * states).sum(1)))


@cache
def architecture(name: str) -> tuple[nn.Module, tuple[int, ...], Callable[..., Tensor]]:
    """The model, the shape of a sample, and a function from both to logits."""
    torch.manual_seed(0)
    if name == "gpt2":
        sizes = {"vocab_size": CLASSES, "n_embd": WIDTH, "n_layer": 3, "n_head": 2}
        config = transformers.GPT2Config(attn_implementation="eager", **sizes)
        model = transformers.GPT2LMHeadModel(config)
        return model, (6, WIDTH), lambda m, x: m(inputs_embeds=x).logits.mean(1)
    if name == "t5":
        sizes = {"vocab_size": CLASSES, "d_model": WIDTH, "d_kv": 8, "d_ff": 32, "num_heads": 2}
        model = transformers.T5ForConditionalGeneration(
            transformers.T5Config(num_layers=2, **sizes)
        )
        ids = torch.randint(CLASSES, (BATCH, 3))
        return (
            model,
            (6, WIDTH),
            lambda m, x: m(inputs_embeds=x, decoder_input_ids=ids).logits.mean(1),
        )
    if name == "resnet":
        sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 2]}
        config = transformers.ResNetConfig(layer_type="basic", num_labels=CLASSES, **sizes)
        model = transformers.ResNetForImageClassification(config)
        return model, (3, 16, 16), lambda m, x: m(x).logits
    return Recurrent(), (6, WIDTH), lambda m, x: m(x)


def overflow(x: Tensor) -> Tensor:
    return torch.exp(x.abs() + 100)


def log_of_negative(x: Tensor) -> Tensor:
    return torch.log(-1 - x.abs())


def division_by_zero(x: Tensor) -> Tensor:
    return (x.abs() + 1) / 0


def root_at_zero(x: Tensor) -> Tensor:
    return x + torch.sqrt(x - x.detach())


def slope_at_edge(x: Tensor) -> Tensor:
    return x + torch.acos(x - x.detach() + 1)


FORWARD = {overflow: "exp", log_of_negative: "log", division_by_zero: "div"}
BACKWARD = {root_at_zero: "sqrt", slope_at_edge: "acos"}
# The model's own op overflows when these get the largest finite input and weight.
PRODUCTS = {F.linear: ("addmm", "mm"), torch.addmm: ("addmm",), torch.conv2d: ("convolution",)}


def run_saturated(function: Any, args: tuple[Any, ...]) -> Tensor:
    huge = [a * 0 + 3e38 if isinstance(a, Tensor) else a for a in args]
    return function(*huge)


class Planter(TorchFunctionMode):
    """Counts the differentiable torch calls of each forward pass, and spoils one of them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.stack: list[str] = []
        self.ops: list[tuple[Any, str]] = []
        self.plan: tuple[int, Callable[[Tensor], Tensor] | None, bool] | None = None
        for name, module in model.named_modules():
            module.register_forward_pre_hook(lambda *_, name=name: self.enter(name))
            module.register_forward_hook(lambda *_: self.leave(), always_call=True)

    def enter(self, name: str) -> None:
        if not self.stack:
            self.ops = []
            self.__enter__()
        self.stack.append(name)

    def leave(self) -> None:
        self.stack.pop()
        if not self.stack:
            self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        position, fault, one_element = self.plan or (-1, None, False)
        if position == len(self.ops) and fault is None and func in PRODUCTS:
            self.ops.append((func, self.stack[-1]))
            return run_saturated(func, args)
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, Tensor) or result.grad_fn is None:
            return result
        self.ops.append((func, self.stack[-1]))
        if position != len(self.ops) - 1 or fault is None:
            return result
        if not one_element:
            return fault(result)
        flat = result.flatten()
        return torch.cat([flat[:-1], fault(flat[-1:])]).view(result.shape)


@dataclass
class Answer:
    phase: str
    step: int
    module: str | None = None
    ops: tuple[str | None, ...] = (None,)
    line: tuple[str, int] | None = None
    tensor: str | None = None
    swallowed: bool = False  # the loss was finite, so the op's own derivative may be the harm

    def verdict(self, incident: nancheck.Incident) -> str:
        phases = (self.phase, "backward") if self.swallowed else (self.phase,)
        pairs = [(incident.phase, phases), (incident.module, (self.module,))]
        pairs += [(incident.step, (self.step,)), (incident.op, self.ops)]
        if self.line is not None:
            pairs += [(incident.filename, self.line[:1]), (incident.lineno, self.line[1:])]
        if self.tensor is not None:
            pairs += [(incident.tensor, (self.tensor,))]
        if all(found in right for found, right in pairs):
            return "exact"
        return "partial" if all(f is None or f in right for f, right in pairs) else "wrong"


def line_of(function: Callable[..., Any], offset: int = 1) -> tuple[str, int]:
    return function.__code__.co_filename, function.__code__.co_firstlineno + offset


def trial(seed: int) -> tuple[str, str]:
    """Return the verdict, and a description for when it is not the one hoped for."""
    choose = random.Random(seed)
    name, phase = ["gpt2", "t5", "resnet", "lstm"][seed % 4], choose.choice(PHASES)
    bad_step = choose.randrange(60, 95) if choose.random() < 0.05 else choose.randrange(6)
    template, shape, logits_of = architecture(name)
    model = copy.deepcopy(template).train()
    planter, optimizer = Planter(model), torch.optim.AdamW(model.parameters(), 1e-4)
    torch.manual_seed(seed)
    with torch.random.fork_rng():
        logits_of(model, torch.randn(BATCH, *shape)).sum().backward()  # lists the ops
    used = [(n, p) for n, p in model.named_parameters() if p.grad is not None and p.grad.any()]
    tensor_name, parameter = choose.choice(used)
    owner = tensor_name.rpartition(".")[0]
    faults = BACKWARD if phase == "backward" else FORWARD
    fault = choose.choice(list(faults))
    answer = Answer(phase, bad_step, None, (faults[fault],), line_of(fault))
    in_loss = phase == "loss" or (phase == "backward" and choose.random() < 0.2)

    plan = None
    if phase in ("forward", "backward") and not in_loss:
        position = choose.randrange(len(planter.ops))
        function, answer.module = planter.ops[position]
        plan = position, fault, choose.random() < 0.5
        if phase == "forward" and function in PRODUCTS:
            plan, answer.ops, answer.line = (
                (position, None, False),
                PRODUCTS[function],
                line_of(run_saturated, 2),
            )
    elif phase == "input":
        answer = Answer(phase, bad_step)
    elif phase == "state":
        answer = Answer(phase, bad_step, owner, tensor=tensor_name)
    elif phase == "optimizer":
        answer = Answer(phase, bad_step, tensor=tensor_name)
        if bad_step:  # no sweep follows, so the next step finds it
            answer = Answer("state", bad_step + 1, owner, tensor=tensor_name)

    harmed = False
    with nancheck.install(model, on_incident="warn", directory=None) as monitor:
        for step in range(bad_step + 2):
            now = step == bad_step
            batch, planter.plan = torch.randn(BATCH, *shape), plan if now else None
            if now and phase == "input":
                batch.view(-1)[choose.randrange(batch.numel())] = choose.choice(
                    [math.nan, math.inf]
                )
            if now and phase == "state":
                parameter.data.fill_(math.nan)
            optimizer.zero_grad()
            logits = logits_of(model, batch)
            loss = F.cross_entropy(
                fault(logits) if now and in_loss else logits, torch.arange(BATCH)
            )
            answer.swallowed |= now and phase == "forward" and bool(loss.isfinite())
            loss.backward()
            if now and phase == "clip":
                parameter.grad.copy_(fault(parameter.grad))
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            values = [loss, *(p.grad for _, p in used if p.grad is not None), *model.buffers()]
            harmed |= step >= bad_step and not all(bool(t.isfinite().all()) for t in values)
            with spoiled_update(optimizer, parameter, now and phase == "optimizer"):
                optimizer.step()
            if monitor.incidents:
                break

    if not monitor.incidents:
        return "missed" if harmed else "harmless", f"{name}, {answer}"
    incident = monitor.incidents[0]
    real = harmed or phase in ("state", "optimizer")
    return answer.verdict(incident) if real else "false alarm", f"{name}, {answer}\n{incident}"


def spoiled_update(optimizer: torch.optim.Optimizer, parameter: Tensor, active: bool) -> Any:
    """As if the optimizer's own arithmetic had gone wrong for one parameter."""

    def spoil(*_: Any) -> None:
        if active:
            parameter.data.fill_(math.nan)

    return optimizer.register_step_post_hook(spoil)


def run(trials: int, first_seed: int = 0) -> tuple[Counter[str], list[str]]:
    """Go on until `trials` faults have done harm."""
    verdicts, details, seed = Counter[str](), [], first_seed
    while verdicts.total() - verdicts["harmless"] < trials:
        verdict, description = trial(seed)
        verdicts[verdict] += 1
        if verdict not in ("exact", "harmless"):
            details.append(f"seed {seed}: {verdict}: {description}")
        seed += 1
    return verdicts, details


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    verdicts, details = run(args.trials, args.seed)
    print(*details, dict(verdicts), sep="\n")
    return int(bool(details))


if __name__ == "__main__":
    sys.exit(main())
