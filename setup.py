"""Builds nancheck._C with ninja. The module neither includes nor links torch."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Never -ffast-math: it lets the compiler assume that NaN and inf do not exist.
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast"]
WARNINGS = ["-Wall", "-Wextra", "-Wshadow"]


def from_environment(name: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(name) or default)


def command(*words: str) -> str:
    return shlex.join(words).replace("$", "$$")


def path_for_ninja(path: str) -> str:
    return os.path.abspath(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        compiler = from_environment("CXX", "c++")
        includes = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
        compile_ = command(*compiler, *FLAGS, *WARNINGS, *includes, *from_environment("CXXFLAGS"))
        shared = (
            ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]
        )
        link = command(*compiler, *shared, *from_environment("LDFLAGS"))
        objects = {source: source.replace("/", "_") + ".o" for source in ext.sources}
        module = path_for_ninja(self.get_ext_fullpath(ext.name))

        with (Path(self.build_temp) / "build.ninja").open("w") as file:
            rules = ninja.Writer(file)
            rules.rule("cxx", f"{compile_} -MMD -MF $out.d -c $in -o $out", depfile="$out.d")
            rules.rule("link", f"{link} $in -o $out")
            for source, object_ in objects.items():
                file.write(f"build {object_}: cxx {path_for_ninja(source)}\n")
            file.write(f"build {module}: link {' '.join(objects.values())}\n")
        subprocess.run([sys.executable, "-m", "ninja", "-C", self.build_temp], check=True)

    def run(self) -> None:
        os.makedirs(self.build_temp, exist_ok=True)
        super().run()


setup(
    ext_modules=[
        Extension("nancheck._C", sorted(p.as_posix() for p in Path("csrc").rglob("*.cpp")))
    ],
    cmdclass={"build_ext": BuildWithNinja},
)
