"""Trains a small Llama on English text with rare corrupt batches, under each guard.

    python benchmarks/accuracy/spikes.py

The text is the language reference that comes with Python, read as bytes.
"""

import argparse
import logging
import math
import random
import statistics
from collections import deque
from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import nancheck

BATCH, LENGTH, CORRUPT_SHARE, FIRST_CORRUPT = 16, 64, 0.01, 100
GUARDS = (
    "clean data",
    "clean data and clipping",
    "no guard",
    "clipping at 1",
    "OLMo's rule",
    "nancheck",
    "nancheck and clipping",
)


class SixSigma:
    """OLMo's rule: skip at 6 standard deviations above the mean of the last 128 steps.

    As in OLMo-core's SkipStepOptimizer, it begins after 64, and skipped steps count too.
    """

    def __init__(self):
        self.history = deque(maxlen=128)

    def skips(self, *values):
        columns = zip(*self.history, strict=True) if len(self.history) >= 63 else ()
        limits = [statistics.fmean(column) + 6 * statistics.stdev(column) for column in columns]
        self.history.append(values)
        return any(value > limit for value, limit in zip(values, limits, strict=False))


def texts():
    """For training, and every tenth piece held out."""
    words = " ".join(" ".join(dict.fromkeys(topics.values())).split()).encode()
    pieces = torch.tensor(list(words)).split(4096)[:-1]
    return torch.cat([p for n, p in enumerate(pieces) if n % 10]), torch.cat(pieces[::10])


def corrupt(batch, kind, generator):
    if kind == 0:  # a binary file
        return torch.randint(256, batch.shape, generator=generator)
    if kind == 1:  # padding, or a line of one character
        return torch.randint(256, (1, 1), generator=generator).expand_as(batch)
    if kind == 2:  # UTF-16, read as bytes
        return torch.stack([batch, torch.zeros_like(batch)], 2).flatten(1)[:, :LENGTH]
    binary = torch.randint(256, batch.shape, generator=generator)
    return torch.cat([binary[: BATCH // 4], batch[BATCH // 4 :]])


def train(guard, seed, steps, text, held_out):
    """Return the held-out loss, and how many corrupt and healthy steps were skipped."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.95), fused=True)
    data, noise = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(seed)
    bad = random.Random(seed).sample(range(FIRST_CORRUPT, steps), round(CORRUPT_SHARE * steps))
    bad = [] if "clean data" in guard else sorted(bad)
    rule, skipped = SixSigma(), set()
    if "nancheck" in guard:
        monitor = nancheck.install(model, on_spike="skip", directory=None)
    for step in range(steps):
        cosine = 0.55 + 0.45 * math.cos(math.pi * step / steps)
        optimizer.param_groups[0]["lr"] = 3e-3 * min((step + 1) / 50, cosine)
        starts = torch.randint(len(text) - LENGTH, (BATCH, 1), generator=data)
        batch = text[starts + torch.arange(LENGTH)]
        if step in bad:
            batch = corrupt(batch, bad.index(step) % 4, noise)
        optimizer.zero_grad()
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        if "clipping" in guard:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if guard == "OLMo's rule":
            norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
            if rule.skips(loss.item(), norm.item()):
                skipped.add(step)
                continue
        optimizer.step()
    if "nancheck" in guard:
        monitor.close()
        skipped = {incident.step for incident in monitor.incidents}
    with torch.no_grad():
        rows = held_out.view(-1, LENGTH)
        final = model.eval()(rows, labels=rows, use_cache=False).loss.item()
    return final, len(skipped & set(bad)), len(bad), len(skipped - set(bad)), steps - len(bad)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("nancheck").setLevel(logging.ERROR)
    print("| Guard | Held-out loss, by seed | Above clean | Corrupt skipped | Healthy skipped |")
    print("|---|---|---|---|---|")
    clean = None
    for guard in GUARDS:
        runs = [train(guard, seed, arguments.steps, *texts()) for seed in range(arguments.seeds)]
        losses, *counts = zip(*runs, strict=True)
        clean = clean or statistics.fmean(losses)
        cells = [guard, ", ".join(f"{loss:.4f}" for loss in losses)]
        cells.append(f"{statistics.fmean(losses) / clean - 1:+.2%}")
        cells += "{} of {}|{} of {}".format(*map(sum, counts)).split("|")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
