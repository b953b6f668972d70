"""Writes one of everything that users store, for tests/test_stored.py.

Run it with a release, never later: python tests/stored.py tests/samples/<version>
"""

import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import nancheck


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x / 2

    @staticmethod
    def backward(context, gradient):
        return gradient / 2


class Model(nn.Linear):
    """The batch's first value picks the fault."""

    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        fault, y = x[0, 0].item(), super().forward(x)
        self.seen += (x[0, 0] - 3).abs().log()
        if fault == 1:
            return (-y.abs()).log()
        return y + (y - y).sqrt() if fault == 2 else y


def train(model, fault, scaler):
    """Its step has an entry of every kind."""
    optimizer = torch.optim.SGD(model.parameters())
    output = model(torch.full((2, 2), float(fault)))
    optimizer.zero_grad()
    scaler.scale(Halve.apply(output).sum()).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)


def fail(sign, model):
    scaler = torch.amp.GradScaler("cpu", 1.0, enabled=sign in ("LOSS", "SKIP"))
    if sign == "OUTPUT":
        with torch.no_grad():
            model(torch.ones(2, 2))
    elif sign == "STATE":
        train(model, 0, scaler)
        model.bias.data[0] = torch.nan
    else:
        train(model, {"LOSS": 1, "GRADIENT": 2, "SKIP": 2, "BUFFER": 3}[sign], scaler)


SIGNS = ("LOSS", "OUTPUT", "GRADIENT", "SKIP", "BUFFER", "STATE")


def write_incident(sign, target):
    torch.manual_seed(0)
    model = Model()
    with tempfile.TemporaryDirectory() as scratch:
        with nancheck.install(model, on_incident="skip", directory=scratch, save_tensors=True) as m:
            fail(sign, model)
        (folder,) = Path(scratch).iterdir()
        assert json.loads((folder / "step/step.json").read_text())["sign"] == sign
        shutil.copytree(folder, target)
    return m.incidents[0]


def objects(incident):
    from nancheck.integrations import lightning, transformers

    scaler = nancheck.GradScaler("cpu", 8.0, min_scale=0.5)
    train(Model(), 0, scaler)
    scaler.update()
    kept = nn.TransformerEncoderLayer(2, 1, 2)
    nancheck.keep_float32(kept, ["linear1"])
    debugged = nn.Linear(2, 2)
    transformers.DebugUnderflowOverflow(debugged)
    debugged(torch.ones(2))
    found = {
        "incident": incident,
        "error": nancheck.NonFiniteError(incident),
        "scaler": scaler,
        "scaler state": scaler.state_dict(),
        "kept": kept,
        "debugged": pickle.loads(pickle.dumps(debugged)),
        "lightning": lightning.NanCheckCallback(on_incident="skip", directory=None),
        "transformers": transformers.NanCheckCallback(on_incident="skip", directory=None),
    }
    try:
        debugged(torch.full((2,), torch.nan))
    except ValueError as error:
        found["debugger's error"] = error
    return found


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    incidents = [write_incident(sign, folder / sign.lower()) for sign in SIGNS]
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects(incidents[0])))
