"""Builds nancheck._C with ninja. The module neither includes nor links torch.

NANCHECK_CUDA is auto, off or required. NANCHECK_CUDA_ARCHS, such as "80 90", narrows the targets.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, OptionError

# Never -ffast-math: it lets the compiler assume that NaN and inf do not exist.
# Without NDEBUG, pybind11 asks who holds the GIL at each change of a reference count.
FLAGS = ["-std=c++17", "-O3", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast"]
WARNINGS = ["-Wall", "-Wextra", "-Wshadow"]
NVCC_FLAGS = ["-std=c++17", "-O3", "--threads=0", "-Xfatbin=-compress-all"]
NVCC_HOST_FLAGS = "-Xcompiler=-fPIC,-fvisibility=hidden"

WITH_CUDA, WITHOUT_CUDA = "csrc/cuda/launcher.cu", "csrc/cuda/absent.cpp"
OLDEST_ARCHITECTURE = 75
# The kernels use nothing newer, so one translation serves this and every later architecture.
NEWEST_FEATURES = 80


def from_environment(name: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(name) or default)


def command(*words: str) -> str:
    return shlex.join(words).replace("$", "$$")


def path_for_ninja(path: str) -> str:
    return os.path.abspath(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def output_of(*words: str) -> str:
    return subprocess.check_output(words, stderr=subprocess.STDOUT, text=True)


def find_nvcc() -> str | None:
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"))
    places = [f"{home}/bin/nvcc" for home in homes if home] or ["nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, places)), None)


def architectures(nvcc: str) -> list[int]:
    listed = re.findall(r"sm_(\d+)\b", output_of(nvcc, "--list-gpu-code"))
    known = sorted(n for n in map(int, listed) if n >= OLDEST_ARCHITECTURE)
    wanted = os.environ.get("NANCHECK_CUDA_ARCHS", "").replace(",", " ").split()
    if not set(wanted) <= set(map(str, known)):
        raise OptionError(f"NANCHECK_CUDA_ARCHS must be some of {known}; got {wanted}")
    return sorted(set(map(int, wanted))) or known


def nvcc_command(nvcc: str) -> list[str]:
    targets = architectures(nvcc)
    codes: dict[int, list[str]] = {}
    for target in targets:
        codes.setdefault(min(target, NEWEST_FEATURES), []).append(f"sm_{target}")
    for features in sorted(codes)[-1:]:
        codes[features].append(f"compute_{features}")  # PTX, for GPUs that this nvcc does not know
    gencodes = [f"-gencode=arch=compute_{n},code=[{','.join(c)}]" for n, c in codes.items()]
    names = " ".join(f"sm_{target}" for target in targets)
    named = f'-DNANCHECK_CUDA_ARCHITECTURES="{names}"'
    return [nvcc, *NVCC_FLAGS, NVCC_HOST_FLAGS, *gencodes, named, *from_environment("NVCCFLAGS")]


def cuda_libraries(nvcc: str) -> list[str]:
    """The nvcc on PATH may be a wrapper script, so it is asked where its toolkit is."""
    steps = output_of(nvcc, "--dryrun", "-c", WITH_CUDA)
    folders = [path for path in re.findall(r'-L([^"\n]+)', steps) if "stubs" not in path]
    folders += [f"{top}/lib" for top in re.findall(r"TOP=(.+)", steps)]  # where PyPI's keeps it
    # With its symbols hidden, this runtime can neither replace torch's nor be replaced by it.
    static = [
        "-lcudart_static",
        "-Wl,--exclude-libs,libcudart_static.a",
        "-ldl",
        "-lrt",
        "-pthread",
    ]
    return [*(f"-L{folder.strip()}" for folder in folders), *static]


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        switch = os.environ.get("NANCHECK_CUDA") or "auto"
        if switch not in ("auto", "off", "required"):
            raise OptionError(f"NANCHECK_CUDA must be auto, off or required; got {switch!r}")
        if switch == "off":
            missing = "NANCHECK_CUDA=off was set"
        elif (nvcc := find_nvcc()) is None:
            missing = "nvcc was not found"
        else:
            try:
                cuda = nvcc_command(nvcc), cuda_libraries(nvcc)
                return self.build_module(ext, WITH_CUDA, *cuda)
            except (OSError, subprocess.CalledProcessError):
                missing = "nvcc failed"
        if switch == "required":
            raise CompileError(f"NANCHECK_CUDA=required is set, but {missing}")
        print(f"nancheck is built without CUDA kernels, because {missing}", file=sys.stderr)
        stand_in = [*from_environment("CXX", "c++"), *FLAGS, f'-DNANCHECK_CUDA_MISSING="{missing}"']
        return self.build_module(ext, WITHOUT_CUDA, stand_in, [])

    def build_module(
        self, ext: Extension, cuda_source: str, compile_cuda: list[str], libraries: list[str]
    ) -> None:
        compiler = from_environment("CXX", "c++")
        includes = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
        compile_ = command(*compiler, *FLAGS, *WARNINGS, *includes, *from_environment("CXXFLAGS"))
        shared = (
            ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]
        )
        link = command(*compiler, *shared, *from_environment("LDFLAGS"))
        # The CUDA source comes first, since it takes longest.
        sources = {cuda_source: "cuda", **dict.fromkeys(ext.sources, "cxx")}
        objects = {source: source.replace("/", "_") + ".o" for source in sources}
        module = path_for_ninja(self.get_ext_fullpath(ext.name))

        with (Path(self.build_temp) / "build.ninja").open("w") as file:
            rules = ninja.Writer(file)
            for name, compile_one in (("cxx", compile_), ("cuda", command(*compile_cuda))):
                rules.rule(name, f"{compile_one} -MMD -MF $out.d -c $in -o $out", depfile="$out.d")
            rules.rule("link", f"{link} $in {command(*libraries)} -o $out")
            for source, object_ in objects.items():
                file.write(f"build {object_}: {sources[source]} {path_for_ninja(source)}\n")
            file.write(f"build {module}: link {' '.join(objects.values())}\n")
        subprocess.run([sys.executable, "-m", "ninja", "-C", self.build_temp], check=True)

    def run(self) -> None:
        os.makedirs(self.build_temp, exist_ok=True)
        super().run()


SOURCES = sorted({path.as_posix() for path in Path("csrc").rglob("*.cpp")} - {WITHOUT_CUDA})
setup(ext_modules=[Extension("nancheck._C", SOURCES)], cmdclass={"build_ext": BuildWithNinja})
