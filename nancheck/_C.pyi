from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

def attach(
    tensor_type: type[torch.Tensor],
    parameter_type: type[torch.nn.Parameter],
    storage_type: type[torch.UntypedStorage],
    parallel_for: int,
    /,
) -> None:
    """Tell the module about torch. `parallel_for` is the address of torch_parallel_for, or 0."""

def instruction_sets() -> dict[str, str]:
    """This architecture's instruction sets, best first, each with why it is missing, or ""."""

def instruction_set() -> str: ...
def select_instruction_set(name: str, /) -> None: ...
def unscalable(tensors: Sequence[object], /) -> list[int]:
    """The indices of all but the dense, real tensors that `scale_many` takes, on any device."""

def measure(tensor: torch.Tensor, /) -> tuple[Any, ...] | None:
    """The fields of a Stats. None if `Rows` would decline the tensor, or a count may be inexact."""

def fold(records: npt.NDArray[np.float64], /) -> tuple[list[int], bool, float, float]:
    """The rows with a NaN or inf, whether any has a NaN, and the absmax and norm of them all."""

def bytes_read() -> int:
    """By all scans so far, on the host and on devices."""

def generator_state(generator: torch.Generator) -> torch.Tensor: ...
def gradients_of(parameters: Iterable[torch.Tensor], /) -> list[torch.Tensor]: ...
def hold_just(dicts: list[Any], values: list[Any], /) -> bool:
    """Whether the dicts, one after another, hold these very objects."""

def attach_faults(
    contain: Callable[[Exception, str], None], count_dispatch_modes: Callable[[], int], /
) -> None: ...
def contained(function: Callable[..., Any], doing: str, in_python: Callable[..., Any], /) -> Any:
    """Does what the wrapper `in_python` does, and leaves to it the calls under a dispatch mode."""

def attach_trees(
    outline_of: Callable[[type], tuple[int, bool]],
    attributes_of: Callable[[object], list[tuple[str, Any]]],
    max_depth: int,
    max_objects: int,
    item_bytes: int,
    /,
) -> None: ...
def tensors_in(tree: Any, objects: bool = False, limit: int = ...) -> list[torch.Tensor]: ...
def copy_data(
    args: Any,
    kwargs: Any,
    known: Iterable[Container[int]],
    room: int,
    small_bytes: int,
    shares: bool,
    /,
) -> tuple[Any, int] | None:
    """A copy of both, and its bytes. None unless they hold only plain containers, objects and
    tensors that need no gradient and whose ids are not `known`. A tensor in an object that is
    over `small_bytes` is not copied, and is allowed only if the copy `shares`."""

def take_over_records(
    log: type,
    hook: type,
    visit: type,
    role: type,
    table_write: Callable[..., int],
    max_labels: int,
    /,
) -> None:
    """Replace `add_inputs` and `add_output` of the log's class, and the call of its hooks."""

def attach_glances(routine: type, small_bytes: int, /) -> None: ...
def allow_glances(routine: object, calls: int, /) -> None:
    """On this thread, and in place of any that were allowed before."""

def end_glances() -> None: ...
def fingerprint(references: list[Any], containers: list[Any], /) -> int:
    """It changes with the attributes of these modules, and the items of these lists and dicts."""

def is_plainly_finite(tree: object, /) -> bool:
    """Whether it has tensors, which `Rows` takes, with no NaN, inf, graph or float16."""

def take_over_probes(
    probe: type,
    runner: type,
    thread: object,
    plain_call: str,
    override: str,
    tables: frozenset[str],
    backward_number: Callable[[], int],
    frame_callback: Callable[[], object],
    max_rewound: int,
    /,
) -> None:
    """Calls of the probe's instances go to C++ from now on. Its `__call__` stays as it is."""

def take_over_unwatched(descriptor: type, /) -> None:
    """Likewise for `__get__`."""

class Rows:
    """Writes records into the rows of a float64 array.

    It declines any tensor but a plain, strided, floating-point one whose memory holds its values.
    """

    def __init__(self, array: npt.NDArray[np.float64], /) -> None: ...
    def write(self, slot: int, tensor: torch.Tensor, /) -> bool:
        """Return False if the tensor was declined."""

    def write_many(self, first_slot: int, tensors: Sequence[torch.Tensor], /) -> list[int]:
        """Return the indices of the declined tensors, whose rows hold the empty record."""

    def scale_many(self, tensors: Sequence[torch.Tensor], factor: float, /) -> list[int]:
        """Multiply in place, and record the results from slot 0. Also declines gaps and float8."""

CUDA_MISSING: str  # why this build has no CUDA kernels, or ""
CUDA_ARCHITECTURES: str
CUDA_RUNTIME_VERSION: int  # 13000 for 13.0
CUDA_SCRATCH_BYTES: int

def cuda_driver_version() -> int:
    """The newest CUDA that the driver runs, or 0 without one."""

class CudaLauncher:
    """Queues kernels that write records into the rows of a float64 tensor. It never waits.

    Its device, that of `scratch`, must be the current one. It declines what `Rows` does, and
    tensors on other devices. A CUDA call that fails raises RuntimeError.
    """

    def __init__(self, scratch: torch.Tensor, stream: int, /) -> None: ...
    def write(
        self, records: torch.Tensor, slot: int, tensor: torch.Tensor, factor: float, /
    ) -> bool:
        """Record `tensor * factor`, and store no product. It launches nothing, and returns False,
        if it declines the tensor or another device is current."""

    def scan(
        self, records: torch.Tensor, first_slot: int, tensors: Sequence[torch.Tensor], /
    ) -> list[int]:
        """Return the indices of the declined tensors, whose rows get the empty record."""

    def scale(
        self,
        records: torch.Tensor,
        tensors: Sequence[torch.Tensor],
        factor: torch.Tensor | float,
        records_known: bool,
        /,
    ) -> list[int]:
        """Like `Rows.scale_many`. A factor of 1 only reads; with `records_known`, not even that."""
