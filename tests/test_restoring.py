"""A recovery puts everything back, or raises and does not claim to have."""

import copy

import numpy as np
import pytest
import torch
from loops import NAN, Net, Trap, sgd, step, watch
from torch import nn

import nancheck

pytestmark = pytest.mark.usefixtures("device")


def state_of(*modules):
    return [t.detach().clone() for m in modules for t in (*m.parameters(), *m.buffers())]


def same(these, those):
    return all(torch.equal(a, b) for a, b in zip(these, those, strict=True))


def drop_a_step(model, optimizer, *others, call=None):
    before = state_of(model, *others)
    step(call or model, optimizer, torch.full((8, 4), NAN))
    assert same(state_of(model, *others), before)


class Writes(nn.Module):
    active = False

    def __init__(self, buffer, write):
        super().__init__()
        self.register_buffer("kept", buffer)
        self.write = write

    def forward(self, x):
        if self.active:
            self.write(self, x.detach())
        return x


WRITES = {
    "in place": lambda module, x: module.kept[:8].copy_(x),
    "through data": lambda module, x: module.kept.data[:8].copy_(x),
    "replaced": lambda module, x: setattr(module, "kept", torch.cat([x, module.kept[:-8]])),
}


@pytest.mark.parametrize("sound_writes", [0, 1, 3])
@pytest.mark.parametrize("write", WRITES)
def test_a_large_buffer_is_restored_from_its_first_write_on(write, sound_writes):
    model = nn.Sequential(Net(), nn.Linear(1, 4), Writes(torch.ones(2**17, 4), WRITES[write]))
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    for index in range(2 + sound_writes):
        model[2].active = index >= 2
        step(model, optimizer)
    model[2].active = True
    drop_a_step(model, optimizer)
    assert "the step was skipped" in str(monitor.incidents[0])


def test_a_large_buffer_that_was_loaded_goes_back_to_what_was_loaded():
    model = nn.Sequential(nn.Linear(4, 4), Writes(torch.ones(2**17, 4), WRITES["in place"]))
    optimizer, _ = sgd(model), watch(model, on_incident="skip")
    step(model, optimizer)
    model[1].kept.fill_(2.0)
    model[1].active = True
    drop_a_step(model, optimizer)


def test_a_constant_table_is_not_copied_at_each_step():
    model = nn.Sequential(nn.Linear(4, 4), Writes(torch.ones(2**17, 4), None))
    optimizer, _ = sgd(model), watch(model, on_incident="skip")
    step(model, optimizer)
    with torch.profiler.profile(profile_memory=True) as profile:
        step(model, optimizer)
    sizes = [max(e.cpu_memory_usage, e.device_memory_usage) for e in profile.events()]
    assert 0 < max(sizes) < 2**20


def write_to_a_weight(module, x):
    module.weight.data[0] = x[0]


def add_a_buffer(module, x):
    module.register_buffer("new", x)


@pytest.mark.parametrize(("write", "name"), [(write_to_a_weight, "weight"), (add_a_buffer, "new")])
def test_what_cannot_be_put_back_raises_and_is_not_called_skipped(write, name):
    model = nn.Sequential(nn.Linear(4, 4), Writes(torch.ones(1), write))
    model[1].weight = nn.Parameter(torch.ones(2, 4))
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    step(model, optimizer)
    model[1].active = True
    with pytest.raises(nancheck.NonFiniteError, match=rf"cannot be undone.*`1\.{name}`"):
        step(model, optimizer, torch.full((8, 4), NAN))
    assert "skipped" not in str(monitor.incidents[-1])


def test_a_buffer_that_was_none_is_harm_when_a_step_fills_it_with_nan():
    model = nn.Sequential(nn.Linear(4, 4), Writes(None, lambda m, x: setattr(m, "kept", x.log())))
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    model[1].active = True
    step(model, optimizer)
    assert (model[1].kept, monitor.incidents[0].op) == (None, "log")


@pytest.mark.parametrize("policy", ["skip", "rollback"])
def test_an_expanded_buffer_is_restored_through_its_one_row(policy):
    row = torch.zeros(4)
    expanded = Writes(row.expand(3, 4), lambda _, x: row.copy_(x[0]))
    model, expanded.active = nn.Sequential(nn.Linear(4, 4), expanded, Net()), True
    optimizer, _ = sgd(model), watch(model, on_incident=policy)
    step(model, optimizer)
    drop_a_step(model, optimizer)


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:The given NumPy array")
def test_read_only_memory_is_not_written(tmp_path):
    np.save(tmp_path / "table.npy", np.array([1.0, np.nan], np.float32))
    model, table = Net(), torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r"))
    model.register_buffer("table", table)
    model.frozen = nn.Parameter(table[:1], requires_grad=False)
    optimizer, monitor = sgd(model), watch(model, on_incident="rollback")
    step(model, optimizer)
    model.head.weight.data.fill_(NAN)
    step(model, optimizer)
    assert "rolled back" in str(monitor.incidents[0])


CHANGES = {
    "assigned": lambda model, norm: setattr(model.blocks[1], "norm", norm),
    "written to the dict": lambda model, norm: model.blocks[1]._modules.update(norm=norm),
    "inserted": lambda model, norm: model.blocks.insert(0, norm),
}


@pytest.mark.parametrize("outside", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_module_that_is_new_in_the_bad_step_is_restored(change, outside):
    model = Net()
    optimizer = sgd(model)
    watch(model, optimizer, on_incident="skip", outside=outside)
    for _ in range(2):
        step(model, optimizer)
    CHANGES[change](model, nn.BatchNorm1d(4, affine=False))
    drop_a_step(model, optimizer)


@pytest.mark.parametrize("place", ["after", "before", "in a wrapper"])
def test_the_buffers_of_an_unwatched_module_are_restored(place):
    model, other = Net(), nn.BatchNorm1d(4 if place == "before" else 1)
    call = {
        "after": lambda x: other(model(x)),
        "before": lambda x: model(other(x)),
        "in a wrapper": nn.Sequential(model, other),
    }[place]
    optimizer, _ = sgd(model), watch(model, on_incident="skip")
    step(call, optimizer)
    drop_a_step(model, optimizer, other, call=call)


@pytest.mark.parametrize("write", WRITES)
def test_a_large_buffer_of_a_loss_is_restored(write):
    model, memory = nn.Linear(4, 4), Writes(torch.ones(2**17, 4), WRITES[write])
    optimizer, _, memory.active = sgd(model), watch(model, on_incident="skip"), True
    step(lambda x: memory(model(x)), optimizer)
    drop_a_step(model, optimizer, memory, call=lambda x: memory(model(x)))


def test_a_lazy_module_outside_the_model_brings_no_warning():
    model, norm = nn.Linear(4, 4), nn.LazyBatchNorm1d()
    with watch(model, on_incident="skip") as monitor:
        step(lambda x: norm(model(x)), sgd(model))
    assert not monitor.warnings


def test_another_loops_sound_step_is_left_alone():
    model, other = Net(), Net()
    optimizer, _ = sgd(model), watch(model, on_incident="skip")
    step(other, sgd(other))
    drop_a_step(model, optimizer, other)


def new_head(model, optimizer):
    model.head = nn.Linear(4, 3)
    optimizer.add_param_group({"params": model.head.parameters()})


def cast(model, optimizer):
    model.double()
    model.register_forward_pre_hook(lambda _, args: args[0].double())
    optimizer.load_state_dict(optimizer.state_dict())


def load(model, optimizer):
    model.load_state_dict(Net().state_dict())


def load_a_part(model, optimizer):
    model.head.load_state_dict(nn.Linear(4, 1).state_dict())


def load_the_optimizer(model, optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["momentum_buffer"].fill_(0.5)
    optimizer.load_state_dict(saved)


@pytest.mark.parametrize("steps_since", [0, 2])
@pytest.mark.parametrize("change", [new_head, cast, load, load_a_part, load_the_optimizer])
def test_a_rollback_never_goes_back_past_a_change(change, steps_since):
    model = Net()
    optimizer, monitor = sgd(model, momentum=0.9), watch(model, on_incident="rollback")
    for _ in range(3):
        step(model, optimizer)
    change(model, optimizer)
    changed = state_of(model)
    for _ in range(steps_since):
        step(model, optimizer)
    model.head.weight.data[0, 0] = NAN
    if steps_since:
        step(model, optimizer)
        assert same(state_of(model), changed)
        assert "rolled back to before step 3" in str(monitor.incidents[0])
    else:
        with pytest.raises(nancheck.NonFiniteError, match=r"no snapshot.*since the last one"):
            step(model, optimizer)


def test_a_rollback_that_leaves_damage_raises(monkeypatch):
    monkeypatch.setattr("nancheck._recovery.snapshots._FROZEN_BYTES", 0)
    model = Net()
    model.head.requires_grad_(False)
    optimizer, monitor = sgd(model), watch(model, on_incident="rollback")
    step(model, optimizer)
    model.head.weight.data[0, 0] = NAN
    with pytest.raises(nancheck.NonFiniteError, match=r"did not mend.*`head\.weight`"):
        step(model, optimizer)
    assert "rolled back" not in str(monitor.incidents[0])


def test_a_saved_step_holds_the_damage_that_a_rollback_has_replaced(tmp_path):
    model = Net()
    optimizer = sgd(model)
    with watch(model, on_incident="rollback", directory=tmp_path, save_tensors=True):
        step(model, optimizer)
        model.head.weight.data[0, 0] = NAN
        step(model, optimizer)
    (folder,) = tmp_path.iterdir()
    assert nancheck.replay(folder, Net()).tensor == "head.weight"


LOADS = {
    "copy_": lambda tensor, saved: tensor.detach().copy_(saved),
    "data.copy_": lambda tensor, saved: tensor.data.copy_(saved),
    "data =": lambda tensor, saved: setattr(tensor, "data", saved.clone()),
    "numpy": lambda tensor, saved: tensor.detach().numpy().__setitem__(..., saved.numpy()),
}


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("fused", [False, True])
def test_a_rollback_does_not_go_back_past_weights_that_were_copied_in(fused, load):
    model, checkpoint = Net(1), Net(1).state_dict()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    monitor = watch(model, on_incident="rollback")
    for number in range(9):
        if number == 5:
            for name, tensor in model.state_dict(keep_vars=True).items():
                LOADS[load](tensor, checkpoint[name])
        if number == 8:
            model.head.weight.data[0, 0] = NAN
        step(model, optimizer)
    assert "rolled back to before step 5" in str(monitor.incidents[0])
    assert torch.equal(model.head.weight, checkpoint["head.weight"])


@pytest.mark.parametrize("period", [1, 2])
def test_upkeep_of_the_weights_takes_no_snapshot_each_time(period):
    model = Net(1)
    optimizer, monitor = sgd(model), watch(model, on_incident="rollback")
    for number in range(9):
        if number == 8:
            model.head.weight.data[0, 0] = NAN
        step(model, optimizer)
        for parameter in model.parameters() if number % period == 0 else ():
            parameter.data.mul_(0.99)
    assert f"rolled back to before step {1 + period}" in str(monitor.incidents[0])


def skip_one_step(model, forward=None, spoils="input"):
    """Two good steps, and a bad one. Return the monitor."""
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    for index in range(3):
        data = {"input": torch.randn(8, 4), "target": torch.randn(8, 4)}
        data[spoils][3, 1] = torch.nan if index == 2 else 0.5
        optimizer.zero_grad()
        ((forward or model)(data["input"]) - data["target"]).square().mean().backward()
        optimizer.step()
    return monitor


@pytest.mark.parametrize("calls", ["b", "bo", "ob", "bb"])
def test_buffers_that_are_lent_to_the_model_stay_the_callers(calls):
    model, before = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), []
    own = dict(model.named_buffers())
    lent = [{name: buffer.clone() for name, buffer in own.items()} for _ in calls]
    buffers = [buffer for some in (own, *lent) for buffer in some.values()]

    def forward(x):
        before[:] = [buffer.clone() for buffer in buffers]
        given = (some if call == "b" else None for call, some in zip(calls, lent, strict=True))
        return sum(torch.func.functional_call(model, b, x) if b else model(x) for b in given)

    assert len(skip_one_step(model, forward).incidents) == 1
    assert all(buffer is own[name] for name, buffer in model.named_buffers())
    assert all(map(torch.equal, buffers, before))


class Centring(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.mean, self.size, self.update = torch.zeros(4), 1.0, update
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        with torch.no_grad():
            self.update(self, x)
        return (x - self.mean) * self.weight / self.size


def test_a_nan_that_passes_through_a_float_is_followed_and_put_back():
    def update(module, x):
        module.size = 0.9 * module.size + 0.1 * x.abs().mean().item()

    (incident,) = skip_one_step(model := Centring(update)).incidents
    assert (incident.phase, incident.samples) == ("input", (3,)) and model.size > 0


def test_a_nan_that_is_written_into_an_attribute_is_not_called_skipped():
    with pytest.raises(nancheck.NonFiniteError, match="NaN is left in the attribute `mean`"):
        skip_one_step(Centring(lambda module, x: module.mean.lerp_(x.mean(0), 0.1)))


def test_a_nan_in_an_attribute_that_each_step_overwrites_does_no_harm():
    monitor = skip_one_step(Centring(lambda module, x: module.mean.copy_(x.mean(0))))
    assert "the step was skipped" in str(monitor.incidents[0])


@pytest.mark.parametrize(
    "update",
    [
        lambda module, x: module.weight.clamp_(max=0.9),
        lambda module, x: setattr(module.weight, "data", module.weight / 2),
        lambda module, x: setattr(module, "weight", nn.Parameter(module.weight / 2)),
    ],
)
def test_what_forward_writes_to_a_weight_is_said_to_stay(update):
    model = nn.Sequential(nn.Linear(4, 4), Centring(update))
    (incident,) = skip_one_step(model, spoils="target").incidents
    assert "what the step itself wrote to `1.weight` stays" in str(incident)


def test_a_first_pass_without_gradients_is_not_taken_for_bad_data():
    model = nn.Sequential(nn.Linear(4, 4), Trap())
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    for armed in (False, True):
        model[1].armed = armed
        with torch.no_grad():
            guess = model(batch := torch.randn(8, 4))
        step(model, optimizer, batch + guess)
    assert [(i.phase, i.op) for i in monitor.incidents][-1] == ("forward", "log")
