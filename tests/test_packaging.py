"""Every way to install gives a package that works outside the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
USE = """
import sys, torch, nancheck
from nancheck._ops import binary, native
assert nancheck.__file__.startswith(sys.argv[1]) and binary.module.__file__.startswith(sys.argv[1])
assert not native.missing and nancheck.stats(torch.tensor([1.0, torch.nan])).nan == 1
print(binary.module.CUDA_MISSING or binary.module.CUDA_ARCHITECTURES)
"""


@pytest.fixture(autouse=True)
def without_cuda(monkeypatch):
    """Its kernels take minutes to build, and the package under test has them."""
    monkeypatch.setenv("NANCHECK_CUDA", "off")


@pytest.fixture
def checkout(tmp_path):
    """What a clone holds, under a name that needs quoting."""
    target = tmp_path / "a check$out"
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, target, ignore=ignored)


def install_and_use(source, tmp_path):
    site = tmp_path / "site"
    subprocess.run([*PIP, site, source], check=True)
    environment = {**os.environ, "PYTHONPATH": str(site)}
    assert (site / "bin/nancheck").exists()
    return subprocess.check_output([sys.executable, "-c", USE, site], env=environment, text=True)


@pytest.fixture
def unoptimized(monkeypatch):
    """For half the time. The wheel's test builds as users do."""
    monkeypatch.setenv("CXXFLAGS", f"{os.environ.get('CXXFLAGS', '')} -O0")


@pytest.mark.usefixtures("unoptimized")
def test_from_a_folder_with_an_nvcc_that_fails(checkout, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text("#!/bin/sh\necho sm_90; [ $1 != -std=c++17 ]\n")
    (tmp_path / "bin/nvcc").chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("NANCHECK_CUDA")
    monkeypatch.delenv("NANCHECK_CUDA_ARCHS", raising=False)
    assert install_and_use(checkout, tmp_path) == "nvcc failed\n"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"NANCHECK_CUDA": "required", "CUDA_HOME": "/none"}, "required is set, but nvcc was not"),
        ({"NANCHECK_CUDA": "yes"}, "must be auto, off or required; got 'yes'"),
    ],
)
def test_a_switch_that_cannot_be_obeyed_stops_the_build(checkout, tmp_path, variables, message):
    environment = {**os.environ, "CUDA_PATH": "", "PIP_QUIET": "0", **variables}
    result = subprocess.run(
        [*PIP, tmp_path / "site", checkout], env=environment, capture_output=True
    )
    assert result.returncode
    assert message in result.stderr.decode()


def test_from_a_wheel_built_from_the_sdist(checkout, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, checkout], check=True)
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as archive:
        shipped = {Path(name).name for name in archive.getnames()}
    assert {path.name for path in (ROOT / "csrc/cuda").iterdir()} <= shipped
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        assert {"nancheck/py.typed", "nancheck/_C.pyi"} <= set(names)
        (binary,) = (name for name in names if name.endswith(".so"))
        assert b"libtorch" not in archive.read(binary)
    assert install_and_use(wheel, tmp_path) == "NANCHECK_CUDA=off was set\n"


@pytest.mark.usefixtures("unoptimized")
def test_from_git_without_nvcc(checkout, tmp_path, monkeypatch):
    monkeypatch.delenv("NANCHECK_CUDA")
    for home in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.setenv(home, str(tmp_path))
    checkout = checkout.rename(tmp_path / "repository")
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Everything"]):
        subprocess.run([*git, *command], check=True)
    assert install_and_use(f"git+{checkout.as_uri()}", tmp_path) == "nvcc was not found\n"
