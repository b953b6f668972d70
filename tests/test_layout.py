"""The rules of docs/architecture.md."""

import re
from pathlib import Path

import nancheck

PACKAGE = Path(nancheck.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
LAYERS = [
    {"__init__", "__main__", "_cli", "_run", "integrations"},
    {"_anomaly", "_arguments", "_audit", "_check", "_install", "_monitor", "_replay"},
    {"_case", "_responder"},
    {"_plot", "_recovery"},
    {"_measures", "_report"},
    {"_diagnosis"},
    {"_watch", "_step", "_capture", "_hooks", "_inventory"},
    {"_scaler", "_float32", "_grad_norm", "_gradients", "_stats"},
    {"_masks", "_shards"},
    {"_ops", "_faults", "_files", "_wording"},
    {"_C", "_extras", "_incident", "_refusals", "_torch", "_version"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def test_imports_point_down():
    for path, source in SOURCES.items():
        depth = DEPTH[path.parts[0].removesuffix(".py")]
        imported = re.findall(r"^\s*from nancheck\.(\w+)", source, re.MULTILINE)
        assert [name for name in imported if DEPTH[name] < depth] == [], path


def test_private_torch_names_live_in_one_module():
    users = {
        str(path)
        for path, source in SOURCES.items()
        if re.search(r"\btorch(\.\w+)*\._[a-zA-Z]", source)
    }
    assert users == {"_torch.py"}


def test_the_public_surface_is_what_all_lists():
    public = {name for name in vars(nancheck) if not name.startswith("_")}
    assert public - {"integrations"} == set(nancheck.__all__) - {"__version__"}
