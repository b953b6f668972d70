"""DebugUnderflowOverflow, against the one in transformers."""

import copy
import pickle
import re
from pathlib import Path

import pytest
import torch
import transformers
from loops import INF, NAN, Fn, Net, reseed, sgd, step, watch, where
from torch import nn
from transformers.debug_utils import DebugUnderflowOverflow as Original

import nancheck
from nancheck import _faults
from nancheck._diagnosis.repeat import KeptCall
from nancheck.integrations.transformers import DebugUnderflowOverflow

pytestmark = pytest.mark.usefixtures("device")

DETECTED = "DebugUnderflowOverflow: inf/nan detected, aborting"
CAUSAL = torch.ones(4, 4).triu(1).bool()


def printed(kind, make, batches, capsys, match, **options):
    reseed()
    model = make()
    kind(model, **options)
    with pytest.raises(ValueError, match=match) as caught:
        for batch in batches:
            model(*batch)
    return capsys.readouterr().out, caught.value


def growing():
    pair = Fn(lambda x: (x, None, (x.argmax(-1), 3)))
    first = Fn(lambda outputs: outputs[0])
    return nn.Sequential(Net(), pair, first, Fn(lambda x: x * 0 + 1), nn.Linear(1, 2))


@pytest.mark.parametrize("bad", [NAN, INF, 3.4e38])
@pytest.mark.parametrize("frames", [21, 3, 60])
def test_the_frames_are_the_originals(capsys, bad, frames):
    batches = [(torch.randn(8, 4),), (torch.zeros(8, 4),), (torch.randn(8, 4).sign() * bad,)]
    arguments = growing, batches, capsys, DETECTED
    theirs, _ = printed(Original, *arguments, max_frames_to_save=frames)
    ours, error = printed(DebugUnderflowOverflow, *arguments, max_frames_to_save=frames)
    assert ours == f"{theirs}{error.incident}\n"
    assert str(error).endswith(str(error.incident))
    assert error.incident.step == 2


def test_traced_batches_and_the_abort_are_the_originals(capsys):
    arguments = growing, [(torch.randn(8, 4),)] * 5, capsys, "aborting after"
    options = {"trace_batch_nums": [0, 2], "abort_after_batch_num": 3}
    theirs, their_error = printed(Original, *arguments, **options)
    ours, error = printed(DebugUnderflowOverflow, *arguments, **options)
    assert (ours, str(error)) == (theirs, str(their_error))


def test_a_transformers_model_differs_only_by_its_dict_outputs(capsys):
    def make():
        config = transformers.T5Config(
            vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=2, num_heads=2, use_cache=False
        )
        model = transformers.T5EncoderModel(config).train()
        nn.init.constant_(model.encoder.block[1].layer[1].DenseReluDense.wo.weight, 3e38)
        return model

    arguments = make, [(torch.arange(12).view(2, 6),)], capsys, DETECTED
    theirs, _ = printed(Original, *arguments)
    ours, error = printed(DebugUnderflowOverflow, *arguments)
    assert ours.startswith(theirs)
    incident = error.incident
    assert (incident.module, incident.op) == ("encoder.block.1.layer.1.DenseReluDense.wo", "mm")


@pytest.mark.parametrize(
    ("wrap", "label"),
    [(lambda y: {"a": [y]}, "output['a'][0]"), (lambda y: [None, y], "output[1]")],
)
def test_dict_and_list_outputs_are_seen_in_the_right_batch(capsys, wrap, label):
    batches = [(torch.ones(2),), (-torch.ones(2),)]
    make = lambda: Fn(lambda x: wrap(x.sqrt()))  # noqa: E731
    text, error = printed(DebugUnderflowOverflow, make, batches, capsys, DETECTED)
    assert f"     nan      nan {label}\n" in text
    assert "batch_number=1\n" in text
    assert (error.incident.step, error.incident.op, error.incident.module) == (1, "sqrt", "")


def test_odd_tensors(capsys):
    model = Fn(lambda *inputs: inputs[0])
    DebugUnderflowOverflow(model, trace_batch_nums=[0])
    sparse = torch.eye(2).to_sparse()
    model(torch.tensor([True, False]), torch.empty(0), torch.tensor([3 + 4j]), sparse)
    assert capsys.readouterr().out.splitlines()[5:9] == [
        "0.00e+00 1.00e+00 input[0]",
        "      no elements input[1]",
        "5.00e+00 5.00e+00 input[2]",
        "0.00e+00 1.00e+00 input[3]",
    ]


@pytest.mark.parametrize(
    "mask",
    [
        lambda x, given: x.masked_fill(CAUSAL, -INF),
        lambda x, given: x + given,
        lambda x, given: x + (~CAUSAL).float().log(),
        lambda x, given: x + (CAUSAL * torch.finfo().min).half(),
        lambda x, given: x.masked_fill(CAUSAL, INF).neg(),
    ],
)
def test_a_mask_stops_nothing_and_is_traced_once(mask):
    calls = []
    masking, softmax = Fn(lambda *args: calls.append(1) or mask(*args)), nn.Softmax(-1)
    model = Fn(lambda x, given: softmax(masking(x, given)))
    model.parts = nn.ModuleList([masking, softmax])
    DebugUnderflowOverflow(model)
    for _ in range(3):
        model(torch.randn(4, 4), torch.randn(4, 4).masked_fill(CAUSAL, -INF))
    assert len(calls) == 4
    with pytest.raises(ValueError, match=DETECTED):
        model(torch.full((4, 4), NAN), torch.zeros(4, 4))


@pytest.mark.parametrize(("value", "stops_at"), [(NAN, "0"), (INF, "0"), (-INF, "1")])
def test_a_written_value_that_masks_nothing(capsys, value, stops_at):
    make = lambda: nn.Sequential(Fn(lambda x: x.masked_fill(CAUSAL, value)), nn.Linear(4, 4))  # noqa: E731
    text, _ = printed(DebugUnderflowOverflow, make, [(torch.ones(4, 4),)], capsys, DETECTED)
    assert re.findall(r"^ {18}(\d) \w+$", text, re.MULTILINE)[-1] == stops_at


def test_an_overflow_to_minus_inf_is_no_mask():
    model = nn.Sequential(Fn(lambda x: x * 1000), nn.Softmax(-1))
    DebugUnderflowOverflow(model)
    with pytest.raises(nancheck.NonFiniteError, match="float16 overflow in `0`"):
        model(torch.tensor([1.0, -100.0]).half())


def test_frames_stay_bounded_after_a_traced_batch():
    model = Net()
    debugger = DebugUnderflowOverflow(model, 5, [0])
    for _ in range(3):
        model(torch.randn(8, 4))
    assert len(debugger.frames) == 5


def test_tracing_a_mask_changes_no_result():
    def train(debug):
        reseed()
        masked = Fn(lambda x: x.masked_fill(CAUSAL[0], -INF))
        model = nn.Sequential(nn.Dropout(), masked, nn.Softmax(-1), Fn(torch.rand_like), Net())
        optimizer = sgd(model)
        if debug:
            DebugUnderflowOverflow(model)
        return [step(model, optimizer) for _ in range(3)], model.state_dict()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_a_call_that_cannot_be_repeated_blames_nothing():
    values = iter([NAN])
    model = Fn(lambda x: x + next(values))
    DebugUnderflowOverflow(model)
    with pytest.raises(nancheck.NonFiniteError, match="could not be repeated") as caught:
        model(torch.ones(2))
    assert (caught.value.incident.phase, caught.value.incident.op) == (None, None)


def test_the_log_file_holds_what_was_printed(capsys):
    arguments = Net, [(torch.full((8, 4), NAN),)], capsys, DETECTED
    text, error = printed(DebugUnderflowOverflow, *arguments, log_dir="debug")
    assert Path("debug/underflow_overflow_rank0.log").read_text() == text
    assert error.incident.phase == "input"
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_a_log_that_cannot_be_written_hides_nothing(capsys, caplog):
    Path("file").touch()
    arguments = Net, [(torch.full((8, 4), NAN),)], capsys, DETECTED
    assert "Detected inf/nan" in printed(DebugUnderflowOverflow, *arguments, log_dir="file")[0]
    assert "cannot write" in caplog.text


@pytest.mark.parametrize(
    "prepare",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: torch.compile(model, backend="eager"),
    ],
)
def test_copies_and_compiled_models_are_checked(prepare):
    model = Net()
    DebugUnderflowOverflow(model)
    model(torch.randn(8, 4))
    model.blocks[1].trap.armed = True
    with pytest.raises(nancheck.NonFiniteError) as caught:
        prepare(model)(torch.randn(8, 4))
    assert (caught.value.incident.module, caught.value.incident.op) == ("blocks.1.trap", "log")


def test_beside_a_monitor():
    masked = Fn(lambda x: x.masked_fill(CAUSAL[0], -INF))
    model = nn.Sequential(nn.Linear(4, 4), masked, nn.Softmax(-1), Fn(torch.sqrt))
    debugger = DebugUnderflowOverflow(model)
    with watch(model) as monitor:
        step(model, sgd(model))
    assert where(monitor) == (0, "backward", "3", "sqrt")
    assert debugger.batch_number == 1


@pytest.mark.parametrize(
    "options",
    [{"max_frames_to_save": -1}, {"trace_batch_nums": 3}, {"abort_after_batch_num": "3"}],
)
def test_bad_arguments_leave_no_hook(options):
    model = nn.ReLU()
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(options))}` must be"):
        DebugUnderflowOverflow(model, **options)
    assert not model._forward_hooks


def test_a_fault_in_the_repeat_costs_only_the_origin(monkeypatch, capsys):
    monkeypatch.setattr(_faults, "_STRICT", False)
    monkeypatch.setattr(KeptCall, "repeat", None)
    batches = [(torch.zeros(2),)]
    _, error = printed(
        DebugUnderflowOverflow, lambda: Fn(lambda x: x / x), batches, capsys, DETECTED
    )
    assert error.incident.op is None


def test_a_spoiled_buffer_is_named():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    model[1].running_mean[0] = NAN
    DebugUnderflowOverflow(model)
    with pytest.raises(ValueError, match=DETECTED) as caught:
        model(torch.ones(2, 4))
    incident = caught.value.incident
    assert (incident.phase, incident.module, incident.tensor) == ("state", "1", "1.running_mean")
