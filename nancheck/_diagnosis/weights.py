"""Stand-ins for the weights that an engine manages, so that a replay runs without the engine.

A stand-in for a sharded weight has its whole shape, and memory only while it is in use. Views and
autograd's saved tensors share that memory, so they follow. About one block's weights are held at a
time, and each gradient is read and dropped as soon as it is complete.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from nancheck import _torch, _torch_ranks
from nancheck._diagnosis.sandbox import Sandbox, Unavailable
from nancheck._diagnosis.taint import storage_of
from nancheck._inventory import all_blocks
from nancheck._step.adapter import Shard
from nancheck._step.watch import Watch

# A model that is smaller than this is kept whole, with its gradients for the code after backward.
_SMALL_BYTES = 2**20


class _Parameters(dict[str, Any]):
    """A custom kernel takes a weight with no operator that a tracer would see."""

    load: Callable[[Iterable[Any]], None]

    def __getitem__(self, name: str) -> Any:
        self.load([parameter := super().__getitem__(name)])
        return parameter


class Weights:
    def __init__(self, sandbox: Sandbox, on_gradient: Callable[[Tensor], None]) -> None:
        self._sandbox, self._on_gradient = sandbox, on_gradient
        self._watches: list[Watch] = []
        self._stand_ins: list[tuple[Shard, Tensor]] = []
        self._fetched: dict[UntypedStorage | None, tuple[Watch, Shard, Tensor]] = {}
        self._loaded = OrderedDict[UntypedStorage, int]()  # with their bytes, oldest first
        self._room = _SMALL_BYTES
        sandbox.callback(self._release)

    def add(self, watch: Watch, model: nn.Module, shards: list[Shard]) -> None:
        self._watches.append(watch)
        keeps_gradients = sum(shard.nbytes for shard in shards) <= _SMALL_BYTES
        buffers = (vars(shard.parameter).get("main_grad") for shard in shards)
        largest = max((b for b in buffers if b is not None), key=Tensor.numel, default=None)
        scratch = None if largest is None else torch.zeros_like(largest).view(-1)
        for shard in shards:
            stand_in = self._stand_in(watch, shard)
            attributes = vars(shard.parameter) if shard.group is None else {}
            if "main_grad" in attributes and scratch is not None:  # fused kernels add to it unseen
                vars(stand_in).update(
                    attributes, main_grad=scratch[: stand_in.numel()].view(shard.shape)
                )
            if stand_in.requires_grad:
                hook = partial(self._take_gradient, keeps_gradients)
                self._sandbox.enter_context(stand_in.register_post_accumulate_grad_hook(hook))
        sizes: dict[nn.Module, int] = {}
        for shard in shards:
            for module, _ in shard.slots:
                sizes[module] = sizes.get(module, 0) + shard.nbytes
        blocks = (
            sum(sizes.get(m, 0) for m in block.modules()) for block in all_blocks(model, {model})
        )
        self._room = max(self._room, *blocks, *sizes.values())
        if any(shard.wrap for shard in shards):
            self._sandbox.enter_context(_torch_ranks.mixing_dtensors())
        if self._fetched:
            self._sandbox.enter_context(
                torch.autograd.graph.saved_tensors_hooks(_pack, self._unpack)
            )

    def install(self) -> None:
        """Again after each rewind, which brings back what the engine had put in the modules."""
        for shard, stand_in in self._stand_ins:
            for module, name in shard.slots:
                vars(module).pop(name, None)
                parameters = _torch.own_parameters(module)
                if not isinstance(parameters, _Parameters):
                    parameters = _torch_ranks.replace_parameters(
                        module, _Parameters(parameters.items())
                    )
                    parameters.load = self.load
                parameters[name] = stand_in
        for watch in self._watches:
            for _, module in watch.named_modules():
                for adapter in watch.adapters:
                    adapter.make_plain(module)
                    for hooks in _torch_ranks.module_hooks(module):
                        for key in [key for key, hook in hooks.items() if adapter.owns(hook)]:
                            del hooks[key]

    def names(self) -> dict[UntypedStorage, Tensor]:
        """The live parameter for each stand-in's memory."""
        named = ((storage_of(stand_in), shard.parameter) for shard, stand_in in self._stand_ins)
        return {storage: parameter for storage, parameter in named if storage is not None}

    def load(self, values: Iterable[Any]) -> None:
        """Give memory to those among them that need it."""
        if not self._fetched:
            return
        storages = (storage_of(value) for value in values if isinstance(value, Tensor))
        wanted = [
            storage for storage in storages if storage in self._fetched and storage is not None
        ]
        for storage in wanted:
            if storage not in self._loaded:
                watch, shard, memory = self._fetched[storage]
                self._make_room(shard.nbytes, wanted)
                storage.resize_(shard.nbytes)
                assert watch.together is not None
                watch.together.fetch(shard, memory)
                self._loaded[storage] = shard.nbytes
            self._loaded.move_to_end(storage)

    def _stand_in(self, watch: Watch, shard: Shard) -> Tensor:
        local = shard.local
        is_at_hand = (local.shape, local.dtype, local.device) == (
            shard.shape,
            shard.dtype,
            shard.device,
        )
        is_at_hand &= shard.group is None
        if not is_at_hand:
            if watch.together is None:
                raise Unavailable("the model is sharded, and the other ranks are not at this point")
            local = torch.empty(shard.shape, dtype=shard.dtype, device=shard.device)
        whole = local if shard.wrap is None else shard.wrap(local)
        stand_in = nn.Parameter(whole, shard.parameter.requires_grad)
        self._sandbox.replace(shard.parameter, stand_in)
        self._stand_ins.append((shard, stand_in))
        if not is_at_hand:
            # `data` has a version counter of its own, so autograd takes no fetch for a change.
            self._fetched[storage := local.untyped_storage()] = watch, shard, local.data
            self._sandbox.scratch.add(storage)
            storage.resize_(0)
        return stand_in

    def _make_room(self, size: int, wanted: list[UntypedStorage]) -> None:
        excess = sum(self._loaded.values()) + size - self._room
        for storage in [storage for storage in self._loaded if storage not in wanted]:
            if excess <= 0:
                return
            excess -= self._loaded.pop(storage)
            storage.resize_(0)

    def _unpack(self, tensor: Tensor) -> Tensor:
        self.load([tensor])
        return tensor

    def _take_gradient(self, keeps: bool, stand_in: Tensor) -> None:
        if stand_in.grad is not None:
            self._on_gradient(stand_in.grad)
        if not keeps:
            stand_in.grad = None

    def _release(self) -> None:
        """At once, since the garbage collector may be off."""
        for storage in self._loaded:
            storage.resize_(0)
        self._loaded.clear()
        self._fetched, self._stand_ins = {}, []
        del self._on_gradient


def _pack(tensor: Tensor) -> Tensor:
    """An output that held its own node would never be freed."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return tensor.detach()
    with _torch.unobserved():
        return tensor.detach()
