"""The seam for optimizers, scalers and engines. `_adapters/` has one file for each."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from nancheck import _torch, _torch_ranks
from nancheck._gradients import gradients_of
from nancheck._ops.pieces import local_part


class LossScale(NamedTuple):
    value: Tensor
    overflow: list[Tensor] | None  # what unscaling found; None while the gradients are scaled
    floor: float = 0.0
    overflow_of_others: Sequence[Tensor] = ()  # of the other optimizers that have been unscaled
    owner: str = "the engine's own"
    # Takes a flag for non-finite gradients, which spares the scaler a pass over them.
    take_overflow: Callable[[Tensor], None] | None = None


class Shard(NamedTuple):
    """This rank's part of a weight that an engine manages. A replay uses a stand-in for it."""

    parameter: Tensor
    slots: list[tuple[nn.Module, str]]  # where forward finds it
    local: Tensor
    shape: torch.Size  # these three are of the weight as forward sees it
    dtype: torch.dtype
    device: torch.device
    group: Any = None  # whose ranks hold the other parts
    start: int = 0  # of `local`, along `dim`
    dim: int | None = None  # None: in the flattened weight
    wrap: Callable[[Tensor], Tensor] | None = None  # if forward sees a tensor subclass

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


def whole_weights(model: nn.Module, wanted: Callable[[Tensor], bool]) -> list[Shard]:
    """Each of these parameters as it is on this rank."""
    found: dict[int, Shard] = {}
    for module in model.modules():
        for name, p in _torch.own_parameters(module).items():
            if p is not None and wanted(p):
                local = local_part(p).detach()
                shard = Shard(p, [], local, local.shape, local.dtype, local.device)
                if _torch.is_dtensor(p):
                    shard = shard._replace(wrap=partial(_torch_ranks.dtensor_like, p))
                found.setdefault(id(p), shard).slots.append((module, name))
    return list(found.values())


class Link(NamedTuple):
    """Of a pipeline's stage: whether it has a stage before it, and one after it."""

    earlier: bool
    later: bool


NO_STAGE = Link(earlier=False, later=False)


class Gate(Protocol):
    """Lets a flag on the device hold back one update, which the host queues without waiting."""

    device: torch.device

    def hold(self, flag: Tensor) -> None:
        """Before the update. The flag is 0 or 1."""

    def release(self) -> None:
        """The update has been queued."""

    def take_back(self) -> None:
        """It was held. Undo what the host has done for it since."""

    def repeat(self) -> bool:
        """Run the held update after all. False once that is too late."""

    def end(self, *, dropped: bool) -> None:
        """The optimizer's step is about to return."""


class Adapter:
    """Answers for one engine, and holds no state of the step. It overrides only what it knows.

    An update brings its own adapter to `_hooks/updates.py`. A watch has those that may spread or
    wrap its model.
    """

    optimizer: Any = None  # what steps, with torch's `param_groups` and `state`
    repeats = False  # it may move the weights, and then ask for gradients again
    frees_gradients = False  # it keeps them outside `grad`, and yet makes them anew at each step
    has_moved_weights = False  # or may have, before it was known to, so there is no copy
    is_sharded = False  # each element of its gradients is on one rank only
    spans_stages = False  # its voters hold other parts of the model

    # The update

    def gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters that it will change, and for each the gradient that it will use."""
        return [], []

    def loss_scale(self) -> LossScale | None:
        return None

    def drop(self) -> Callable[[], None] | None:
        """Keep the update from changing anything. What is returned is called after it."""
        raise NotImplementedError

    def gate(self, *, lags: bool) -> Gate | str:
        """Or why it takes no flag. If it `lags`, the verdict comes after later steps."""
        return "its update is not made by one of torch's fused optimizers"

    def exposed(self, largest_gradient: float) -> list[Tensor]:
        """The parameters that it may damage though their gradients are finite."""
        return []

    def is_running(self) -> bool:
        """Whether its own code has made the present call. An error may have ended it unseen."""
        return False

    def note_backward(self) -> None:
        """Its own code has run a backward pass, so its gradients are about to be judged."""

    def abort(self) -> None:
        """An error is leaving the update. Training must be able to go on once it is caught."""

    def mend(self) -> str | None:
        """After a dropped step, for what its backward pass wrote. Return what stays spoiled."""
        return None

    def state(self) -> list[Tensor]:
        """What a snapshot holds beside the model and its optimizers."""
        return []

    # The ranks

    def meet(self, watch: Any, wrapper: object) -> None:
        """This object, which may be anything, was given to `install` or is calling the model."""

    def voters(self, model: nn.Module) -> list[Any]:
        """Process groups. A collective over each in turn reaches every rank of the model."""
        return []

    def share_of_gradients(self, model: nn.Module) -> float | None:
        """For shards that look like plain tensors: one over the ranks that hold each element."""
        return None

    def ranks_left(self, groups: Sequence[Any]) -> int | str | None:
        """How many still train, if some have stopped; or why that cannot be known."""
        return None

    def may_shrink(self, model: nn.Module) -> bool:
        """Whether `ranks_left` may ever have an answer."""
        return False

    # The model

    def is_outside(self, module: nn.Module) -> bool:
        """Whether this call of one of the model's modules is the trainer's own code."""
        return False

    def stand_in(self, function: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        """What a replay runs in place of an autograd.Function of the engine's."""
        return function, args

    def link(self, module: nn.Module) -> Link | None:
        """If a call of this module is a stage of a pipeline."""
        return None

    def shards(self, model: nn.Module) -> list[Shard]:
        """The weights that a replay must not use as they are."""
        return []

    def stored(self, model: nn.Module) -> dict[int, Tensor]:
        """By id, for parameters that do not hold their own values: this rank's part."""
        return {}

    def make_plain(self, module: nn.Module) -> None:
        """Take the engine's code out of a sandbox's copy of this module."""

    def owns(self, hook: object) -> bool:
        """Whether a replay must leave out this hook of a module or tensor."""
        return False

    def obstacle(self, model: nn.Module, *, backward_of_round: int | None) -> str | None:
        """Why the model as it is, or that round's backward pass, cannot be replayed."""
        return None


def comes_from(function: object, package: str) -> bool:
    return str(getattr(function, "__module__", "")).startswith(package)


class ByHand(Adapter):
    """The loop's own code applies `grad`. It is the base of what torch's optimizers do."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters

    def gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        return with_gradients(self.parameters)

    def drop(self) -> Callable[[], None] | None:
        for gradient in self.gradients()[1]:
            gradient.detach().zero_()
        return None


def with_gradients(parameters: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Those that have one, and theirs."""
    gradients = gradients_of(parameters)
    if len(gradients) < len(parameters):
        found = [(p, g) for p in parameters if (g := gradient_of(p)) is not None]
        parameters, gradients = [p for p, _ in found], [g for _, g in found]
    return parameters, gradients


def gradient_of(parameter: Tensor) -> Tensor | None:
    """Loops in Megatron's style move it to a buffer of their own."""
    gradient = parameter.grad
    return vars(parameter).get("main_grad") if gradient is None else gradient
