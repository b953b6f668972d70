"""The CUDA kernels: whether a device may use them, and calls on its current stream."""

import math
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from nancheck import _torch
from nancheck._ops import binary, plain
from nancheck._ops.record import FIELDS, NORM

SWITCH = "NANCHECK_CUDA"
DEVICE_TYPE = "cuda"

Part = tuple[list[int], Tensor]  # indices into a list of tensors, and a record for each

_READABLE = (Tensor, torch.nn.Parameter)
_REINSTALL = (
    f"To get them, install nancheck again with {SWITCH}=required and `pip install --no-cache-dir`, "
    "with CUDA_HOME at a CUDA toolkit that this driver supports, or its nvcc on PATH"
)

_problems: dict[torch.device, str | None] = {}  # of the devices that have been tried
_warned = False


class Launcher:
    """Bound to the stream that is current when it is made, on which it must also be used.

    Its memory comes from torch's allocator on that stream. So the memory is not reused while a
    kernel needs it, and under a capture it belongs to the graph.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        scratch = self._empty(binary.module.CUDA_SCRATCH_BYTES // torch.float64.itemsize)
        with _made_current(device):
            self._stream = _torch.cuda_stream_handle(device.index)
            self._kernels = binary.module.CudaLauncher(scratch, self._stream)

    def new_records(self, count: int) -> Tensor:
        return self._empty(count, FIELDS)

    def write(self, records: Tensor, row: int, tensor: Tensor, factor: float) -> bool:
        """Record `tensor * factor`, unless the device or stream has changed or is capturing."""
        return (
            _torch.cuda_stream_handle(self._device.index) == self._stream
            and not torch.cuda.is_current_stream_capturing()
            and self._kernels.write(records, row, tensor, factor)
        )

    def scan(self, records: Tensor, first_row: int, tensors: Sequence[Tensor]) -> list[int]:
        """Return the indices of the declined tensors, whose rows get the empty record."""
        with _made_current(self._device):
            return self._kernels.scan(records, first_row, tensors)

    def scale(
        self, records: Tensor, tensors: Sequence[Tensor], factor: Tensor | float, known: bool
    ) -> list[int]:
        """Record the products. If the records are `known` already, a factor of 1 costs nothing."""
        if isinstance(factor, Tensor):
            factor = factor.to(self._device, torch.promote_types(factor.dtype, torch.float32))
        with _made_current(self._device):
            return self._kernels.scale(records, tensors, factor, known)

    def _empty(self, *shape: int) -> Tensor:
        with _torch.unobserved():
            return torch.empty(shape, dtype=torch.float64, device=self._device)


def _made_current(device: torch.device) -> AbstractContextManager[None]:
    is_current = torch.cuda.current_device() == device.index
    return nullcontext() if is_current else torch.cuda.device(device.index)


def current_stream(device: torch.device) -> torch.Stream | None:
    """Of any kind of device that has streams."""
    accelerator = torch.accelerator.current_accelerator()
    has_streams = accelerator is not None and accelerator.type == device.type
    return torch.accelerator.current_stream(device) if has_streams else None


def is_capturing(device: torch.device) -> bool:
    """Whether work for this device goes into a CUDA graph now, and does not run."""
    if device.type != DEVICE_TYPE:
        return False
    with _made_current(device):
        return torch.cuda.is_current_stream_capturing()


def by_device(
    tensors: Sequence[Tensor], indices: Iterable[int]
) -> tuple[dict[torch.device, list[int]], list[int]]:
    """Split indices into those to offer to each device's kernels, and the rest."""
    groups: dict[torch.device, list[int]] = defaultdict(list)
    for index in indices:
        if type(tensors[index]) in _READABLE:
            groups[tensors[index].device].append(index)
        else:
            groups[torch.device("meta")].append(index)  # a subclass's device may be pretended
    rest = [i for device in list(groups) if not serves(device) for i in groups.pop(device)]
    return groups, sorted(rest)


def records_of(
    tensors: Sequence[Tensor],
    indices: Iterable[int],
    factor: Tensor | float | None = None,
    known: Tensor | None = None,
) -> tuple[list[Part], list[int]]:
    """Record the tensors that the kernels take, and return the indices of the others too.

    With a `factor`, multiply them first; `known` then has all the tensors' records as they were.
    """
    groups, rest = by_device(tensors, indices)
    parts = []
    for device, group in groups.items():
        launcher, members = Launcher(device), [tensors[index] for index in group]
        records = launcher.new_records(len(group))
        if factor is None:
            declined = launcher.scan(records, 0, members)
        elif known is not None and len(group) == len(tensors):
            declined = launcher.scale(records.copy_(known), members, factor, True)
        else:
            declined = launcher.scale(records, members, factor, False)
        parts.append((group, records))
        rest += [group[index] for index in declined]
    return parts, sorted(rest)


def serves(device: torch.device) -> bool:
    """Whether to use the kernels there. The first call for a device tests them, and waits."""
    global _warned
    if device.type != DEVICE_TYPE:
        return False
    if device not in _problems:
        if is_capturing(device):
            return False  # a test must wait, so this one graph gets plain torch
        try:
            _problems[device] = problem = _find_problem(device)
        except torch.OutOfMemoryError:
            return False  # that says nothing about the kernels
        if problem and not (_warned or _not_wanted() or binary.missing):
            _warned = True
            warnings.warn(
                f"nancheck uses plain torch on {device}, which is much slower than its CUDA "
                f"kernels, because {problem}. Set {SWITCH}=off to silence this",
                stacklevel=2,
            )
    return _problems[device] is None


def _not_wanted() -> str | None:
    if os.environ.get(SWITCH) == "off":
        return f"{SWITCH}=off is set"
    return "this torch is for AMD GPUs" if torch.version.hip else None


def _not_built() -> str | None:
    if reason := _not_wanted() or binary.missing:
        return reason
    reason = binary.module.CUDA_MISSING
    return f"it was built without them: {reason}. {_REINSTALL}" if reason else None


def _find_problem(device: torch.device) -> str | None:
    if reason := _not_built():
        return reason
    try:
        driver, runtime = binary.module.cuda_driver_version(), binary.module.CUDA_RUNTIME_VERSION
        if driver // 1000 < runtime // 1000:
            found = f"supports only CUDA {_version(driver)}" if driver else "was not found"
            return f"they need CUDA {_version(runtime)}, and the driver {found}. {_REINSTALL}"
        with _torch.unobserved(), _made_current(device):
            passed = _self_test(device)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        return f"their self-test could not run: {error}. {_REINSTALL}"
    return None if passed else "their self-test gave wrong results; please report this"


def _version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _self_test(device: torch.device) -> bool:
    """Runs every kernel, which also loads it: later, that could make a launch wait."""
    values = torch.arange(40_003, dtype=torch.float32, device="cpu").sin().mul(100).round()
    values[1], values[20_000], values[-1] = math.nan, math.inf, -math.inf
    factor = torch.full((), 0.25, dtype=torch.float32, device=device)
    launcher = Launcher(device)
    found: list[Tensor] = []
    wanted: list[Tensor] = []

    def views(flat: Tensor) -> list[Tensor]:
        return [flat[1:], flat[:0], flat[:4000].view(40, 100)[:, 1:]]

    def check(on_device: list[Tensor], on_host: list[Tensor], scale: bool = False) -> None:
        found.append(records := launcher.new_records(len(on_device)))
        wanted.extend(map(plain.record_of, on_host))
        if scale:
            launcher.scale(records, on_device, factor, False)
        else:
            launcher.scan(records, 0, on_device)

    scalable = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2, *scalable):
        host = values.to(dtype)
        copy = host.to(device, non_blocking=True, copy=True)
        check(views(copy), views(host))
        if dtype in scalable:
            found.append(records := launcher.new_records(1))
            wanted.append(plain.record_of(host * 0.5))
            launcher.write(records, 0, copy, 0.5)  # the next check shows that it stored nothing
            check([copy], [host * 0.25], scale=True)
            check([copy], [host * 0.25])

    # NVCCFLAGS can make the kernels flush these to zero, and torch.set_flush_denormal the host.
    steps = torch.tensor([0, 3, 2, 5], device="cpu")
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        bits, limits = torch.int32 if dtype.itemsize == 4 else torch.int16, torch.finfo(dtype)
        subnormals = steps.to(bits).view(dtype).to(device, non_blocking=True)
        check([subnormals], [steps.double() * (limits.tiny * limits.eps)])

    # An event, since a blocking copy would trip torch.cuda.set_sync_debug_mode.
    actual, right = torch.cat(found).to("cpu", non_blocking=True), torch.stack(wanted)
    if (stream := current_stream(device)) is not None:
        stream.record_event().synchronize()
    agrees = actual == right
    agrees[:, NORM] = actual[:, NORM].isclose(right[:, NORM], rtol=1e-4)
    return bool(agrees.all())


def describe() -> dict[str, str]:
    if reason := _not_built():
        return {"cuda": f"plain torch; the kernels are not in use because {reason}"}
    version = _version(binary.module.CUDA_RUNTIME_VERSION)
    facts = {"cuda": f"native kernels, CUDA {version}, {binary.module.CUDA_ARCHITECTURES} and PTX"}
    for index in range(torch.cuda.device_count()):
        device = torch.device(DEVICE_TYPE, index)
        problem = _find_problem(device)
        state = f"plain torch, because {problem}" if problem else "the self-test passed"
        facts[f"  {device}"] = f"{torch.cuda.get_device_name(index)}; {state}"
    return facts if len(facts) > 1 else {**facts, "  devices": "torch sees none"}
