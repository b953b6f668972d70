"""A model on several GPUs has as many backward threads, and a server calls one from many."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from interleaving import interleavings
from loops import NAN, Fn, sgd, watch
from torch import nn

from nancheck._ops.record import MAX
from nancheck._ops.table import Table, read_records
from nancheck.integrations.transformers import DebugUnderflowOverflow


def filled(value):
    return torch.full((3,), float(value))


# Each returns the slot of a record whose maximum is `value`.
WRITERS = {
    "one": lambda table, value: table.write(filled(value)),
    "many": lambda table, value: table.write_many([filled(0), filled(value)]).stop - 1,
    "product": lambda table, value: table.write_product(filled(2 * value), 0.5),
    "records": lambda table, value: (
        table.write_records(torch.from_numpy(read_records([filled(value)]))).start
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("capacity", "on_device"), [(1, False), (3, False), (1, True)])
@pytest.mark.parametrize("writer", WRITERS)
def test_no_record_is_lost_when_another_thread_grows_the_table(
    request, writer, capacity, on_device
):
    def scenario():
        table, value = Table(capacity), next(values)
        table.write(filled(0))

        def others():
            slots = [write(table, value + 1) for write in WRITERS.values()]
            return slots, table.read()[slots, MAX].tolist()

        return (table, value), lambda: WRITERS[writer](table, value), others

    if on_device:
        request.getfixturevalue("emulated")
    unit = "line" if on_device else "opcode"  # within a line stands for within the host's scan
    values = iter(range(1, 10**6, 2))  # new ones, since fresh memory may hold an earlier table's
    runs = interleavings(scenario, within="_ops/table.py", unit=unit, patience=0.002)
    for (table, value), slot, (slots, early) in runs:
        assert early == [value + 1] * len(slots)
        assert table.read()[[slot, *slots], MAX].tolist() == [value, *early]


@pytest.mark.parametrize("asks", [Table.read, Table.ready, Table.is_on_host])
def test_records_arrive_while_another_thread_opens_a_stream(emulated, asks):
    def scenario():
        table = Table()
        table.write(filled(1))

        def other():
            seen = table.read()[0, MAX]
            with emulated.new_stream():
                return seen, table.write(late)

        return table, lambda: asks(table), other

    late = filled(2)  # its kernel runs only at the read
    for table, _, (seen, slot) in interleavings(scenario, within="_ops", patience=0.002):
        assert [seen, table.read()[slot, MAX]] == [1, 2]


def test_a_frame_holds_no_other_threads_values():
    def scenario():
        model = Fn(torch.neg)
        debugger = DebugUnderflowOverflow(model)
        return debugger, lambda: model(filled(1)), lambda: model(filled(2))

    for debugger, _, _ in interleavings(scenario, within="_ops/table.py", patience=0.005):
        assert sorted(frame.rows[0][MAX] for frame in debugger.frames) == [1, 2]


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(3, 1, bias=False) for _ in range(2))

    def forward(self, x):
        return [head(x).sum() for head in self.heads]


def stepping_in_backward(**options):
    model = TwoHeads()
    optimizers = {p: torch.optim.SGD([p], lr=0.5, momentum=0.9) for p in model.parameters()}
    for parameter, optimizer in optimizers.items():
        nn.init.zeros_(parameter)
        parameter.register_post_accumulate_grad_hook(lambda _, o=optimizer: o.step())
    return model, watch(model, list(optimizers.values()), **options)


@pytest.mark.parametrize("within", ["_step/machine.py", "_step/verdict.py", "_step/damage.py"])
@pytest.mark.parametrize("slope", [1.0, NAN])
@pytest.mark.slow
def test_optimizers_step_in_backward_on_two_threads(within, slope):
    def scenario():
        model, monitor = stepping_in_backward(on_incident="skip")
        first, second = model(filled(1))
        return (model, monitor), first.backward, lambda: second.backward(torch.tensor(slope))

    for (model, monitor), _, _ in interleavings(scenario, within=within, patience=0.01):
        monitor.close()
        first, second = (head.weight.unique().item() for head in model.heads)
        if slope == 1:
            assert (first, second, monitor.incidents) == (-0.5, -0.5, [])
        else:  # the first update is dropped too if the harm was known by then
            assert (first in (0, -0.5), second, len(monitor.incidents)) == (True, 0, 1)
            assert ("no weight was changed" in str(monitor.incidents[0])) == (first == 0)


def test_a_policy_in_backward_holds_up_no_other_model():
    both = threading.Barrier(2, timeout=30)

    def agree(incident):
        both.wait()
        return "skip"

    def fail(model):
        model(filled(1))[0].backward(torch.tensor(NAN))

    models, monitors = zip(*(stepping_in_backward(on_incident=agree) for _ in "ab"), strict=True)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(fail, models))
    assert [len(monitor.incidents) for monitor in monitors] == [1, 1]


def test_an_update_in_backward_is_not_undone_under_its_optimizer():
    """On another device's thread, it may be running still."""
    model, monitor = stepping_in_backward(on_incident="skip", outside=False)
    first, second = model(filled(1))
    model.heads[1].weight.grad = torch.full((1, 3), NAN)  # as if it had just arrived
    first.backward()
    second.backward()
    assert [head.weight.unique().item() for head in model.heads] == [-0.5, 0]
    assert "but earlier ones of the step were" in str(monitor.incidents[0])


def test_a_model_may_be_watched_and_trained_while_another_steps():
    def scenario():
        model = nn.Linear(3, 1)
        optimizer = sgd(model)
        monitors = [watch(model, optimizer)]
        model(filled(1)).sum().backward()

        def train_another():
            other = nn.Linear(3, 1)
            monitors.append(watch(other, its_own := sgd(other)))
            its_own.step()
            return other

        return (model, monitors), optimizer.step, train_another

    for (_, monitors), _, _ in interleavings(scenario, within="_step/watch.py", patience=0.01):
        for monitor in monitors:
            monitor.close()
            assert monitor.incidents == []
