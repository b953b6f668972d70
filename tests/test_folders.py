"""Incident folders: writing them, `nancheck show`, and `nancheck.replay`."""

import collections
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from loops import NAN, Fn, Net, fingerprint, sgd, step, watch
from torch import nn

import nancheck
from nancheck._cli import main
from nancheck._report import folders

pytestmark = pytest.mark.usefixtures("device")

TESTS = Path(__file__).parent
SAMPLE = TESTS / "samples/incident-1"
REPORTS = Path("nancheck-reports")


def fail(model=None, batch=None, steps=2, **options):
    model = Net() if model is None else model
    optimizer = sgd(model)
    with nancheck.install(
        model, **{"on_incident": "skip", "save_tensors": True, **options}
    ) as monitor:
        for _ in range(steps):
            step(model, optimizer)
        step(model, optimizer, torch.full((8, 4), NAN) if batch is None else batch)
    return monitor, max(REPORTS.glob("2*"), default=None)


def python(code, *arguments):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path])}
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)


def strict(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def test_a_folder_holds_the_text_strict_json_and_history_but_no_tensors(capsys):
    monitor, folder = fail(save_tensors=False)
    (incident,) = monitor.incidents
    assert sorted(p.name for p in folder.iterdir()) == [
        "history.json",
        "incident.json",
        "report.txt",
    ]
    document = strict(folder / "incident.json")
    assert (document["format"], document["version"]) == ("nancheck incident", 1)
    assert nancheck.Incident(**document["incident"], _report="") == incident
    assert strict(folder / "history.json")["format"] == "nancheck history"
    for path in (folder, REPORTS, folder / "incident.json"):
        assert main(["show", str(path)]) == 0
        assert capsys.readouterr().out == f"{incident}\n" == (folder / "report.txt").read_text()
    with pytest.raises(ValueError, match="holds no tensors: `save_tensors=True` was not given"):
        nancheck.replay(folder, Net())


class Root(nn.Module):
    """The model of the committed sample."""

    def __init__(self, eps=0.0):
        super().__init__()
        self.linear, self.eps = nn.Linear(4, 2), eps

    def forward(self, x):
        return (self.linear(x).abs() * x[:, :1].abs() + self.eps).sqrt()


def test_the_sample_of_version_1_opens_whole(capsys):
    assert main(["show", str(SAMPLE)]) == 0
    assert capsys.readouterr().out == (SAMPLE / "report.txt").read_text()
    assert main(["plot", str(SAMPLE)]) == 0
    incident = nancheck.replay(SAMPLE, Root())
    assert (incident.step, incident.phase, incident.module, incident.op) == (
        2,
        "backward",
        "",
        "sqrt",
    )


@pytest.mark.slow
def test_replay_in_a_new_process():
    model = Net()
    optimizer, monitor = sgd(model), nancheck.install(model, on_incident="warn", save_tensors=True)
    for index in range(3):
        model.blocks[2].trap.armed = index == 2
        step(model, optimizer)
    code = "import sys, loops, nancheck; print(repr(nancheck.replay(sys.argv[1], loops.Net())))"
    result = python(code, *REPORTS.iterdir())
    assert result.stdout == f"{monitor.incidents[0]!r}\n", result.stderr


def test_replay_draws_the_same_random_numbers():
    def build():
        return nn.Sequential(nn.Linear(4, 4), Fn(lambda x: x + (torch.rand(8, 1) - 0.02).log()))

    model = build()
    optimizer, monitor = sgd(model), nancheck.install(model, on_incident="skip", save_tensors=True)
    while not monitor.incidents:
        step(model, optimizer)
    (samples,) = (line for line in str(monitor.incidents[0]).splitlines() if "sample" in line)
    assert samples in str(nancheck.replay(*REPORTS.iterdir(), build()))


@pytest.mark.parametrize("watched", [False, True])
def test_replay_shows_whether_a_fix_works_and_leaves_no_mark(watched):
    monitor, folder = fail(Root(), torch.zeros(8, 4))
    for eps, expected in ((0.0, monitor.incidents[0]), (1e-6, None)):
        model = Root(eps)
        other, before = watched and watch(model), fingerprint(model)
        assert nancheck.replay(folder, model) == expected
        assert fingerprint(model) == before
        assert not watched or other.incidents == []
    assert len(list(REPORTS.iterdir())) == 1


def test_replay_says_that_an_edit_outside_the_model_is_not_seen():
    model = nn.Linear(4, 1)
    with nancheck.install(model, on_incident="warn", save_tensors=True) as monitor:
        (model(torch.ones(8, 4)) - 9).log().mean().backward()
    again = nancheck.replay(*REPORTS.iterdir(), model)
    assert again == monitor.incidents[0] and "as it was saved" in str(again)
    assert "   |" in str(monitor.incidents[0]) and "   |" not in str(again)


def test_or_an_edit_before_the_model():
    model = nn.Linear(4, 1)
    with nancheck.install(model, on_incident="warn", save_tensors=True):
        model((torch.ones(8, 4) - 9).log()).mean().backward()
    assert "so no edit is seen" in str(nancheck.replay(*REPORTS.iterdir(), model))


class Divides(nn.Linear):
    def __init__(self, config, read):
        super().__init__(4, 1)
        self.config, self.read = config, read

    def forward(self, x):
        return super().forward(x) / self.read(self.config)


class Dotted(dict):
    def __init__(self, **settings):
        super().__init__(settings)
        self.__dict__ = self


CONFIGURATIONS = {
    "dict": (dict, lambda config: config["heat"]),
    "ordered": (collections.OrderedDict, lambda config: config["heat"]),
    "list": (lambda heat: [2.0, heat], lambda config: config[1]),
    "tuple": (lambda heat: (2.0, heat), lambda config: config[1]),
} | {
    kind.__name__: (kind, lambda config: config.heat)
    for kind in (
        types.SimpleNamespace,
        Dotted,
        collections.namedtuple("Named", "heat"),
        dataclasses.make_dataclass("Frozen", ["heat"], frozen=True),
        dataclasses.make_dataclass("Slotted", ["heat"], slots=True),
    )
}


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_a_setting_that_the_run_changed_is_saved_and_one_that_it_did_not_may_be_fixed(name):
    make, read = CONFIGURATIONS[name]
    for first, expected in ((1.0, "div"), (0.0, None)):
        model = Divides(make(heat=first), read)
        with nancheck.install(model, on_incident="warn", save_tensors=True):
            model.config = make(heat=0.0)
            model(torch.ones(8, 4)).mean().backward()
        fresh = Divides(make(heat=1.0), read)
        assert getattr(nancheck.replay(max(REPORTS.iterdir()), fresh), "op", None) == expected
        assert fresh.config == make(heat=1.0)


@pytest.mark.parametrize("is_buffer", [False, True])
def test_replay_says_when_it_has_replaced_a_tensor_that_a_fix_may_be_in(is_buffer):
    def build(eps):
        layer = Fn(lambda x: (x * 0 + model[1].eps).log())
        model = nn.Sequential(nn.Linear(4, 1), layer)
        if is_buffer:
            layer.register_buffer("eps", None, persistent=False)
        layer.eps = torch.tensor(eps)
        return model

    _, folder = fail(build(0.0), torch.ones(8, 4), steps=0)
    assert "with the saved `1.eps`" in str(nancheck.replay(folder, build(1e-6)))
    assert "with the saved" not in str(nancheck.replay(folder, build(0.0)))


Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Batch:
    pair: Pair
    extras: dict


def test_a_structured_batch_replays():
    def build():
        def forward(batch):
            assert isinstance(batch, Batch) and batch.extras["type"] is torch.float32
            return batch.pair.x[batch.extras["rows"]] / batch.pair.y

        return nn.Sequential(Fn(forward), nn.Linear(4, 1))

    batch = Batch(Pair(torch.ones(8, 4), 0.0), {"type": torch.float32, "rows": slice(4), 1: NAN})
    monitor, folder = fail(build(), batch, steps=0)
    strict(folder / "step/step.json")
    assert nancheck.replay(folder, build()) == monitor.incidents[0]


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_generated_token_replays_with_its_cache(cache):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=32, num_hidden_layers=2, rms_norm_eps=0.0, **sizes)
    model = LlamaForCausalLM(config).eval().requires_grad_(False)
    model.model.embed_tokens.weight[7] = 0
    options = {"sequence_bias": [[[7], 99.0]], "cache_implementation": cache}
    with (
        pytest.raises(nancheck.NonFiniteError) as raised,
        nancheck.install(model, save_tensors=True),
    ):
        model.generate(torch.tensor([[1, 3, 4]]), max_new_tokens=2, disable_compile=True, **options)
    (folder,) = REPORTS.glob("2*")
    assert nancheck.replay(folder, model) == raised.value.incident
    assert raised.value.incident.op == "rsqrt"
    for layer in model.modules():
        vars(layer).update({"variance_epsilon": 1e-6} if "Norm" in type(layer).__name__ else {})
    assert nancheck.replay(folder, model) is None


def test_only_the_batch_is_saved_of_the_data_that_it_is_a_view_of():
    data = torch.full((100_000, 4), NAN)
    _, folder = fail(batch=data[:8])
    assert (folder / "step/tensors.pt").stat().st_size < 100_000


def test_tensors_over_the_cap_are_left_out():
    monitor, folder = fail(save_tensors=1000)
    assert not (folder / "step").exists()
    assert "over the limit of 1000" in monitor.warnings[0]
    with pytest.raises(ValueError, match="over the limit of 1000"):
        nancheck.replay(folder, Net())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: Net(2), "it lacks blocks.2.linear.bias"),
        (lambda: Net(4), "it also has blocks.3.linear.bias"),
        (lambda: Net().to("meta"), "meta device"),
        (lambda: setattr(net := Net(), "head", nn.Linear(4, 2)) or net, r"\[2, 4\], not \[1, 4\]"),
    ],
)
def test_another_model_is_refused(model, message):
    with pytest.raises(ValueError, match=f"not the model that .* was saved from.*{message}"):
        nancheck.replay(fail()[1], model())


def test_the_oldest_folders_go_but_not_the_first_or_a_strangers():
    (REPORTS / "0-mine").mkdir(parents=True)
    (REPORTS / "0-mine/incident.json").touch()
    model = nn.Linear(4, 1)
    optimizer, _ = sgd(model), nancheck.install(model, on_incident="skip", max_skips=99)
    for _ in range(30):
        step(model, optimizer, torch.full((8, 4), NAN))
    steps = [strict(f / "incident.json")["incident"]["step"] for f in sorted(REPORTS.glob("2*"))]
    assert steps == [0, *range(11, 30)]
    assert (REPORTS / "0-mine").exists()


@pytest.mark.parametrize(("room", "kept"), [(300, False), (9000, True)])
def test_a_full_disk_hides_nothing_and_leaves_no_half(room, kept):
    resource = pytest.importorskip("resource")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    model = Net()
    optimizer, monitor = sgd(model), nancheck.install(model, save_tensors=True)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(nancheck.NonFiniteError):
            step(model, optimizer, torch.full((8, 4), NAN))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert f"could not save its {'tensors' if kept else 'report'}" in monitor.warnings[0]
    assert len(list(REPORTS.rglob("*"))) == (4 if kept else 0)


def test_a_directory_that_cannot_be_made_hides_nothing():
    Path("file").touch()
    monitor, _ = fail(directory="file/reports")
    assert len(monitor.incidents) == 1
    assert "could not save its report" in monitor.warnings[0]


KILLED = """
import os, signal, sys, torch, test_folders
def rename(source, target, original=os.rename):
    if os.path.basename(target) == "step" or sys.argv[1] == "report":
        os.kill(os.getpid(), signal.SIGKILL)
    original(source, target)
os.rename = rename
type(test_folders.REPORTS).rename = rename
test_folders.fail(on_incident="raise")
"""


@pytest.mark.parametrize("during", ["report", "tensors"])
@pytest.mark.cpu_only
@pytest.mark.slow
def test_a_kill_in_mid_write_leaves_no_half(during):
    assert python(KILLED, during).returncode == -signal.SIGKILL
    found = folders.incident_folders(REPORTS)
    assert len(found) == (during == "tensors")
    for folder in found:
        with pytest.raises(ValueError, match="could not finish writing them"):
            nancheck.replay(folder, Net())
    (scratch,) = REPORTS.glob(".*")
    os.utime(scratch, (0, 0))
    fail()
    assert not scratch.exists()


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


@pytest.fixture
def folder():
    return shutil.copytree(SAMPLE, Path("copy"))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_text(path.read_text()[:200]), "cut short"),
        (lambda path: path.write_text('{"a": 1}'), "not a nancheck incident"),
        (lambda path: edit(path, lambda d: d.update(version=2)), "a newer nancheck wrote it"),
        (lambda path: edit(path, lambda d: d.pop("report")), "it lacks"),
        (lambda path: edit(path, lambda d: d["incident"].update(step="2")), "`incident.step`"),
        (lambda path: edit(path, lambda d: d["incident"].update(phase=[])), "`incident.phase`"),
        (Path.unlink, "no incident's folder"),
        (lambda path: shutil.rmtree(path.parent), "does not exist"),
    ],
)
def test_a_bad_incident_file_is_named_with_its_cause(folder, spoil, cause, capsys):
    spoil(folder / "incident.json")
    assert main(["show", str(folder)]) == 2
    assert cause in capsys.readouterr().err
    with pytest.raises(ValueError, match=cause):
        nancheck.replay(folder, Root())


def test_a_path_that_the_system_refuses_does_not_hide_the_others(folder, capsys):
    assert main(["show", "a" * 300, str(folder)]) == 2
    shown = capsys.readouterr()
    assert "name too long" in shown.err and "error: " in shown.out


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def flip_a_bit(path):
    data = path.read_bytes()
    at = data.index(torch.load(path)[0].numpy().tobytes())
    path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


def call(function):
    return lambda path: edit(path, lambda d: d["entries"][1].update(function=function))


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("tensors.pt", lambda path: path.write_bytes(path.read_bytes()[:999]), "cut short"),
        ("tensors.pt", flip_a_bit, "checksum"),
        ("tensors.pt", lambda path: torch.save([Touches()], path), "other than tensors"),
        ("tensors.pt", lambda path: torch.save({"a": torch.ones(1)}, path), "not the list"),
        ("tensors.pt", lambda path: torch.save([], path), "does not go with tensors.pt"),
        ("step.json", lambda path: edit(path, lambda d: d.update(version=9)), "newer"),
        ("step.json", lambda path: edit(path, lambda d: d.update(entries=[{}])), "damaged"),
        ("step.json", call("torch.save"), "torch.save, which is not available"),
        ("step.json", call("torch.Tensor.apply_"), "not available"),
        ("step.json", call("Function:Unknown"), "not available"),
    ],
)
def test_a_bad_step_is_refused_and_runs_nothing(folder, name, spoil, cause):
    spoil(folder / "step" / name)
    model = Root()
    before = fingerprint(model)
    with pytest.raises(ValueError, match=cause):
        nancheck.replay(folder, model)
    assert fingerprint(model) == before
    assert not Path("touched").exists()


def test_show_prints_a_files_text_as_text(folder, capsys):
    edit(folder / "incident.json", lambda d: d.update(report="a\x1b[2Jb\nc\ud800"))
    assert main(["show", str(folder)]) == 0
    assert capsys.readouterr().out == "a\\x1b[2Jb\nc\\ud800\n"
