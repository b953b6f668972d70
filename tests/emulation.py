"""Builds the CUDA sources for the CPU, and lets CPU tensors stand for a GPU's."""

import ctypes
import functools
import importlib.util
import re
import subprocess
import sys
import sysconfig
import threading
from contextlib import contextmanager

import torch
from harness import CSRC, FLAGS, NATIVE, lacking, require

from nancheck import _torch
from nancheck._ops import binary, cuda, native, table


@functools.cache
def toolkit_headers():
    require("g++", "nvcc")
    steps = subprocess.check_output(
        ["nvcc", "--dryrun", "-c", CSRC / "cuda/launcher.cu"], stderr=subprocess.STDOUT, text=True
    )
    return ["-isystem", re.search(r'INCLUDES="-I([^"]+)"', steps)[1]]


def compile_(source, folder, *flags):
    output = folder / f"{source.parent.name}_{source.stem}.o"
    subprocess.run(["g++", *FLAGS, *flags, "-c", source, "-o", output], check=True)
    return output


def compile_shim(folder):
    flags = ["-O2", "-fPIC", "-fcf-protection=none", *toolkit_headers()]
    return compile_(NATIVE / "cuda_shim.cpp", folder, *flags)


def compile_kernels(folder, *flags, csrc=CSRC):
    shimmed = ["-include", NATIVE / "cuda_shim.h", '-DNANCHECK_CUDA_ARCHITECTURES="emulated"']
    as_cpp = ["-x", "c++", "-Wno-unknown-pragmas", "-fno-strict-aliasing", *toolkit_headers()]
    return compile_(csrc / "cuda/launcher.cu", folder, *flags, *shimmed, *as_cpp)


def build_module(folder):
    if importlib.util.find_spec("pybind11") is None:
        lacking("pybind11")
    import pybind11

    flags = ["-fPIC", "-fvisibility=hidden"]
    python = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    objects = [compile_shim(folder), compile_kernels(folder, "-O2", *flags)]
    sources = [*CSRC.glob("*.cpp"), *CSRC.glob("cpu/*.cpp")]
    objects += [compile_(source, folder, *flags, *python) for source in sources]
    # -Bsymbolic keeps a CUDA build of torch from lending its own runtime's functions.
    subprocess.run(
        ["g++", "-shared", "-Wl,-Bsymbolic", *objects, "-o", folder / "_C.so"], check=True
    )


def load_module(folder):
    """nancheck._C again, from the same bindings, with the shim where the CUDA runtime was."""
    if not (path := folder / "_C.so").exists():
        folder.mkdir(exist_ok=True)
        build_module(folder)
    spec = importlib.util.spec_from_file_location("emulated._C", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.attach(torch.Tensor, torch.nn.Parameter, torch.UntypedStorage, 0)
    return module


class Event:
    def __init__(self, stream):
        self.stream, self.done = stream, not stream.gpu.is_slow
        stream.events.append(self)

    def query(self):
        assert not self.stream.gpu.capturing
        return self.done

    def synchronize(self):
        self.stream.gpu.waits += 1
        self.done = True


class Stream:
    """Kernels on any but the default stream run only once something is ordered after them."""

    def __init__(self, gpu, handle):
        self.gpu, self.handle, self.events = gpu, handle, []

    def synchronize(self):
        self.gpu.waits += 1
        while self.events:
            self.events.pop().done = True

    def run(self, keep=False):
        self.gpu.shim.shim_run_stream(ctypes.c_void_p(self.handle), keep)

    def wait_stream(self, other):
        other.run()

    def wait_event(self, event):
        event.done = True

    def record_event(self):
        return Event(self)

    def __enter__(self):
        self.run()  # torch's own operations, which follow, run at once
        self._before, self.gpu.stream = self.gpu.stream, self

    def __exit__(self, *error):
        self.gpu.stream = self._before


class Gpu:
    """While this is installed, nancheck takes the CPU for a CUDA device, and reads no tensor on it
    but through the emulated kernels or plain torch."""

    def __init__(self, module, monkeypatch):
        self.shim = ctypes.CDLL(module.__file__)
        self.shim.shim_forget_streams()
        for name in ("launch_status", "drops_launches", "runs_backwards", "current_device"):
            self.set(name, 0)
        self.set("driver_version", module.CUDA_RUNTIME_VERSION)
        self._default, self._current, self._streams = Stream(self, 0), threading.local(), 0
        self.capturing = self.is_slow = False
        self.waits = 0

        patch, cpu, on_host = monkeypatch.setattr, torch.device("cpu"), table.on_host
        patch(binary, "module", module)
        patch(native, "missing", "the CPU stands for a GPU")
        patch(cuda, "DEVICE_TYPE", "cpu")
        patch(cuda, "_problems", {cpu: None})
        patch(cuda, "_warned", False)
        for name, loaded in list(sys.modules.items()):
            if name.startswith("nancheck.") and vars(loaded).get("on_host") is on_host:
                patch(loaded, "on_host", lambda tensor: False)
        patch(_torch, "cuda_stream_handle", lambda index: self.stream.handle)
        patch(cuda, "current_stream", lambda device: self.stream if device == cpu else None)
        patch(torch.cuda, "current_device", lambda: cpu.index)
        patch(torch.cuda, "is_initialized", lambda: self.capturing)
        patch(torch.cuda, "is_current_stream_capturing", lambda: self.capturing)

    @property
    def stream(self):
        """The current one, which is each thread's own."""
        return getattr(self._current, "stream", self._default)

    @stream.setter
    def stream(self, stream):
        self._current.stream = stream

    def set(self, name, value):
        ctypes.c_int.in_dll(self.shim, f"shim_{name}").value = value

    @property
    def launches(self):
        return ctypes.c_int.in_dll(self.shim, "shim_launches").value

    def new_stream(self):
        self._streams += 1
        return Stream(self, self._streams)

    @contextmanager
    def capture(self):
        """Yields a function that replays the kernels."""
        graph = self.new_stream()
        with graph:
            self.capturing = True
            yield lambda: graph.run(keep=True)
            self.capturing = False
