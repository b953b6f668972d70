"""`nancheck run`: finding the models in this process, then the real command."""

import copy
import gc
import inspect
import io
import json
import os
import signal
import socket
import subprocess
import sys
import weakref
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from loops import NAN, Net, fingerprint, reseed, sgd, step
from torch import nn

import nancheck
from nancheck._cli import main
from nancheck._run.discovery import Discovery
from nancheck._step.watch import active_watches

pytestmark = pytest.mark.slow


@contextmanager
def running(**options):
    discovery = Discovery({"directory": None, **options})
    try:
        yield
    finally:
        discovery.finish()


def watched():
    return [watch.model for watch in active_watches()]


def fault_at(bad_step, model, take_step):
    with pytest.raises(nancheck.NonFiniteError) as caught:
        for index in range(bad_step + 1):
            model.blocks[1].trap.armed = index == bad_step
            take_step()
    incident = caught.value.incident
    return incident.step, incident.module, incident.op


@pytest.mark.parametrize("bad_step", [0, 2])
@pytest.mark.parametrize("outside", [True, False])
@pytest.mark.parametrize("scaled", [True, False])
def test_the_optimizers_model_is_watched_from_its_first_step(bad_step, outside, scaled):
    with running(outside=outside):
        model = Net()
        optimizer = sgd(model)
        scaler = torch.amp.GradScaler("cpu") if scaled else None
        found = fault_at(bad_step, model, lambda: step(model, optimizer, scaler=scaler))
    assert found == (bad_step, "blocks.1.trap", "log")


@pytest.mark.parametrize("bad_step", [0, 2])
def test_updates_written_by_hand(bad_step):
    def take_step():
        model(torch.randn(8, 4)).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad
        model.zero_grad()

    with running():
        model = Net()
        assert fault_at(bad_step, model, take_step) == (bad_step, "blocks.1.trap", "log")


def test_a_model_updated_by_hand_stays_watched_beside_an_optimizers():
    with running():
        by_hand, other = Net(), Net()
        by_hand(torch.randn(8, 4)).sum().backward()
        by_hand.zero_grad()
        sgd(other)
        assert watched() == [by_hand, other]


def test_an_unpickled_optimizer():
    file, model = io.BytesIO(), Net()
    torch.save((model, sgd(model)), file)
    with running():
        model, optimizer = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        assert fault_at(1, model, lambda: step(model, optimizer)) == (1, "blocks.1.trap", "log")


def test_a_compiled_model_after_another_compiled_call():
    with running():
        teacher = Net().requires_grad_(False)
        teacher.register_forward_hook(lambda *args: None)  # so Dynamo traces Module.__call__
        torch.compile(teacher, backend="eager", fullgraph=True)(torch.randn(8, 4))
        model = Net()
        compiled = torch.compile(model, backend="eager")
        optimizer = sgd(compiled)
        assert watched() == [model]
        step(compiled, optimizer)
        with pytest.raises(nancheck.NonFiniteError, match="step 1"):
            step(compiled, optimizer, torch.full((8, 4), NAN))


def test_only_trained_models_are_watched_and_each_as_a_whole():
    with running():
        teacher, generator, critic = Net(), Net(), Net()
        teacher(torch.randn(8, 4))  # with gradients, before any optimizer
        features = nn.Sequential(*generator.blocks)
        average = copy.deepcopy(generator)
        torch.optim.Adam([{"params": [p]} for p in generator.blocks[0].parameters()])
        optimizer = sgd(critic)
        for module in (teacher, features, average):
            module(torch.randn(8, 4))
        assert watched() == [generator, critic]
        extra = nn.Linear(1, 1)
        optimizer.add_param_group({"params": extra.parameters()})
        assert watched() == [generator, critic, extra]


def test_a_larger_model_takes_over_from_its_part():
    with running():
        backbone = Net()
        step(backbone, sgd(backbone))
        whole = nn.Sequential(backbone, nn.Linear(1, 1))
        sgd(whole)
        assert watched() == [whole]


def test_a_part_stays_watched_when_the_script_drops_the_whole():
    with running():
        whole = nn.ModuleDict({"net": Net()})
        model, optimizer = whole["net"], sgd(whole)
        del whole
        assert fault_at(1, model, lambda: step(model, optimizer))[:2] == (1, "net.blocks.1.trap")


def test_lazy_and_meta_models():
    with running():
        lazy = nn.Sequential(nn.LazyLinear(1))
        with torch.device("meta"):
            empty = Net()
        optimizer, _ = sgd(lazy), sgd(empty)
        assert watched() == [lazy, empty]
        step(lazy, optimizer)
        with pytest.raises(nancheck.NonFiniteError, match="step 1"):
            step(lazy, optimizer, torch.full((8, 4), NAN))


def test_a_dropped_model_is_freed_at_once():
    with running():
        model = Net()
        optimizer = sgd(model)
        step(model, optimizer)
        weight = weakref.ref(model.head.weight)
        del model, optimizer
        assert weight() is None


@pytest.mark.parametrize("first", [True, False])
def test_the_scripts_own_install_wins(first):
    with running():
        model = Net()
        optimizer = None if first else sgd(model)
        monitor = nancheck.install(model, on_incident="warn", directory=None)
        model.blocks[1].trap.armed = True
        step(model, optimizer or sgd(model))
        assert len(monitor.incidents) == len(watched()) == 1


def test_it_changes_nothing():
    def train():
        reseed()
        model = Net()
        optimizer = torch.optim.AdamW(model.parameters())
        return [step(model, optimizer) for _ in range(3)], fingerprint(model, optimizer)

    with running():
        ours = train()
    assert ours == train()


def test_the_last_check_reports_but_leaves_the_exit_code_alone(caplog):
    with running():
        model = Net()
        optimizer = sgd(model)
        for _ in range(2):
            step(model, optimizer)
        model.head.weight.data[0, 0] = NAN
    assert "head.weight" in caplog.text


def test_it_says_so_if_it_finds_no_model(caplog):
    with running():
        torch.optim.SGD([nn.Parameter(torch.ones(3))])
    assert "watched nothing" in caplog.text


def test_or_if_the_script_only_evaluates(caplog):
    with running(), torch.no_grad():
        Net()(torch.ones(8, 4))
    assert "watched nothing" in caplog.text


def test_or_if_it_cannot_see_an_update_by_hand(caplog):
    with running(outside=False):
        (model := Net())(torch.ones(8, 4)).sum().backward()
    assert "watched nothing" in caplog.text and model.head.bias.grad is not None


def test_every_option_of_install_has_a_flag(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["run", "--help"])
    text = capsys.readouterr().out
    for name in inspect.signature(nancheck.install).parameters.keys() - {
        "model",
        "optimizer",
        "scaler",
    }:
        flag = name.replace("_", "-")
        assert f"--{flag}" in text or f"--no-{flag}" in text


@pytest.fixture
def launched(monkeypatch):
    """The command and the options that `nancheck run WORDS` starts Python with."""

    def execve(program, command, environment):
        raise StopIteration(command, json.loads(environment["NANCHECK_RUN"]))

    def launch(*words, python=()):
        monkeypatch.setattr(sys, "argv", ["nancheck", "run", *words])
        monkeypatch.setattr(sys, "orig_argv", ["python", *python, *sys.argv])
        with pytest.raises(StopIteration) as caught:
            main(["run", *words])
        return caught.value.args

    monkeypatch.setattr(os, "execve", execve)
    Path("train.py").touch()
    return launch


def test_flags_become_options(launched):
    flags = "--on-incident=warn --every 7 --include a.* --include b --no-outside --directory out"
    _, options = launched(*flags.split(), "train.py", "--every", "1")
    assert options == {
        "on_incident": "warn",
        "every": 7,
        "include": ["a.*", "b"],
        "outside": False,
        "directory": os.path.abspath("out"),
    }
    assert launched("--no-directory", "train.py")[1] == {"directory": None}


def test_every_flag_that_takes_a_value_takes_its_default(launched):
    for name, parameter in inspect.signature(nancheck.install).parameters.items():
        if type(value := parameter.default) in (int, str) and name != "directory":
            assert launched(f"--{name.replace('_', '-')}={value}", "train.py")[1][name] == value


@pytest.mark.parametrize("own", [["--", "-m", "x"], ["--e", "--ver", "-h"], ["", "-", "--every=x"]])
def test_the_scripts_arguments_are_its_own(launched, own):
    assert launched("train.py", *own)[0][1:] == ["--", "train.py", *own]
    assert launched("--", "train.py", *own)[0][1:] == ["--", "train.py", *own]
    assert launched("--every", "2", "-m", "pkg.train", *own)[0][1:] == ["-m", "pkg.train", *own]


def test_pythons_own_flags_are_kept(launched):
    command, _ = launched("train.py", python=["-X", "dev", "-Werror", "-OEum"])
    assert command[1:] == ["-X", "dev", "-W", "error", "-O", "-u", "--", "train.py"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "name the script"),
        (["absent.py"], "there is no script 'absent.py'"),
        (["--every", "0", __file__], "--every must be an integer of at least 1; got 0"),
        (["--every", "x", __file__], "invalid int value: 'x'"),
        (["--on-incident", "fix", __file__], "invalid choice: 'fix'"),
        (["--directory", __file__, __file__], "--directory must be the path of a folder"),
        (["--evry=2", __file__], "--evry"),
    ],
)
def test_bad_input_gets_one_line(words, said, capsys, launched):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *words])
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line


NANCHECK = [sys.executable, "-m", "nancheck", "run"]

PROBE = """
import os, signal, sys
print(__name__, __spec__, sys.argv, sys.path, "torch" in sys.modules, os.sched_getaffinity(0))
print(getattr(sys, "customized", None), input(), signal.getsignal(signal.SIGTERM))
print("to stderr", file=sys.stderr)
signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
try:
    print("ready", flush=True)
    signal.pause()
except ZeroDivisionError:
    sys.excepthook(KeyError, KeyError(), None)
    sys.exit(37)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's affinity")
def test_the_script_cannot_tell():
    Path("probe.py").write_text(PROBE)
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import sys; sys.customized = True")
    folders = os.pathsep.join(filter(None, ["site", os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": folders, "OMP_PROC_BIND": "true"}

    def outcome(*command):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(
            [*command, "probe.py", "a b", "--every"], env=environment, text=True, **pipes
        ) as process:
            print("typed", file=process.stdin, flush=True)
            lines = [process.stdout.readline() for _ in range(3)]
            process.send_signal(signal.SIGTERM)
            return lines, process.communicate(timeout=120), process.returncode

    plain = outcome(sys.executable)
    assert plain[2] == 37 and plain[0][1].startswith("True typed")
    assert outcome(*NANCHECK) == plain


TRAIN = """
import os, sys, torch
from loops import NAN, Net, step

def train(rank):
    torch.distributed.init_process_group(
        "gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2
    )
    for dtype in (torch.float16, torch.bfloat16):
        torch.manual_seed(0)
        model = Net()
        optimizer = torch.optim.AdamW(model.parameters())
        scaler = torch.amp.GradScaler("cpu", 64.0) if dtype == torch.float16 else None
        model = torch.nn.parallel.DistributedDataParallel(model)
        model.forward = torch.autocast("cpu", dtype)(model.forward)
        batches = torch.randn(2, 6, 8, 4)
        batches[1, 3, 5] = NAN
        for batch in batches[rank]:
            step(model, optimizer, batch, scaler)
        assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
        assert {float(state["step"]) for state in optimizer.state.values()} == {5}
    torch.distributed.destroy_process_group()
    os.write(1, f"rank {rank} got {sys.argv[1:]}\\n".encode())

if __name__ == "__main__" and "RANK" in os.environ:
    train(int(os.environ["RANK"]))
elif __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_two_ranks_name_a_bad_sample_and_skip_it(launcher):
    Path("train.py").write_text(TRAIN)
    if launcher == "torchrun":
        address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        command = [*TORCHRUN, *address, *NANCHECK[1:], "--on-incident", "skip", "train.py"]
    else:
        command = [*NANCHECK, "--on-incident", "skip", "-m", "train"]
    folders = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, folders)), "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        [*command, "--lr", "1"],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == [f"rank {r} got ['--lr', '1']" for r in (0, 1)]
    assert result.stderr.count("step 3, rank 1") == 2, result.stderr
    assert result.stderr.count("sample 5 of the batch") == 2
    assert list(Path("nancheck-reports").glob("*/report.txt"))


def test_a_model_that_the_garbage_collector_has_frozen():
    with running():
        model = Net()
        gc.freeze()
        try:
            optimizer = sgd(model)
            found = fault_at(2, model, lambda: step(model, optimizer))
        finally:
            gc.unfreeze()
    assert found == (2, "blocks.1.trap", "log")


def test_a_copy_of_a_model_and_its_optimizer():
    with running():
        first = Net()
        optimizer, model = copy.deepcopy((sgd(first), first))
        assert fault_at(1, model, lambda: step(model, optimizer)) == (1, "blocks.1.trap", "log")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_modules():
    with running():
        scripted, model = torch.jit.script(nn.Sequential(nn.Linear(4, 1))), Net()
        optimizer = sgd(model)
        assert fault_at(1, model, lambda: step(model, optimizer)) == (1, "blocks.1.trap", "log")
        optimizer = sgd(scripted)
        step(scripted, optimizer)
        with pytest.raises(nancheck.NonFiniteError, match="input, step 1"):
            step(scripted, optimizer, torch.full((8, 4), NAN))
