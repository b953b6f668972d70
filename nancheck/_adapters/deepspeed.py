"""DeepSpeed's engine, with or without ZeRO. It is never imported here.

Its optimizer is judged before its `step`, where the gradients are reduced but still scaled.
A dropped step ends as one of the engine's own overflows does, except that the loss scale stays.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from nancheck._adapters.engine import guarded, note_unknown, optimizer_named, run_scaling
from nancheck._adapters.wrappers import run_unnoted, unwrap
from nancheck._faults import is_meant
from nancheck._gradients import gradients_of
from nancheck._hooks.wrapping import wrap_method
from nancheck._ops import handover
from nancheck._step.adapter import Adapter, Link, LossScale, Shard, comes_from, whole_weights
from nancheck._step.watch import Watch

_KNOWN_VERSION = "0.19."
# Modes that work in another way, by the attribute of the engine or its optimizer that shows them.
_UNREADABLE = {"swap_optimizer": "offloading to NVMe", "zenflow": "ZenFlow"}
_UNTESTED = {
    "pipeline_parallelism": "its own pipeline engine",
    "has_moe_layers": "its own mixture of experts",
    "torch_autocast_gradscaler": "float16 `torch_autocast`",
    "_deepcompile_active": "DeepCompile",
}


class _Update(Adapter):
    """For an optimizer that leaves the gradients in `grad`, and the base of the others."""

    needs: tuple[str, ...] = ("optimizer", "overflow")

    def __init__(self, engine: Any) -> None:
        self._inner: Any = weakref.proxy(engine.optimizer)
        self._parameters = [p for p in engine.module.parameters() if p.requires_grad]
        self._nothing = [torch.empty(0, dtype=p.dtype, device="cpu") for p in self._parameters]
        name = f"{type(engine.basic_optimizer).__name__} in DeepSpeed"
        self.optimizer = optimizer_named(name, [*self._parameters, *self._masters()])
        self._is_scaled = engine.fp16_enabled()
        self._scale = torch.ones((), device="cpu")

    def _masters(self) -> list[Tensor]:
        """Those that the optimizer inside does not hold between steps."""
        return []

    def _parts(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        return ((parameter, parameter.grad) for parameter in self._parameters)

    def gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        """The same parameters on every rank, also those of which it has no part."""
        parts = {id(parameter): part for parameter, part in self._parts() if part is not None}
        return self._parameters, list(map(parts.get, map(id, self._parameters), self._nothing))

    def _scaler(self) -> Any:
        return getattr(self._inner, "loss_scaler", None) or self._inner.loss_scale_config

    def scale(self) -> float | None:
        if getattr(self._inner, "custom_loss_scaler", False):
            return float(self._inner.external_loss_scale)
        if torchs := getattr(self._inner, "torch_autocast_gradscaler", None):
            return float(torchs.get_scale())
        return float(self._scaler().cur_scale) if self._is_scaled else None

    def loss_scale(self) -> LossScale | None:
        if (scale := self.scale()) is None:
            return None
        scaler = self._scaler()
        is_dynamic = getattr(scaler, "dynamic", False) or getattr(
            scaler, "dynamic_loss_scale", False
        )
        floor = getattr(scaler, "min_scale", 1.0) if is_dynamic else scale
        return LossScale(self._scale.fill_(scale), None, floor, owner="DeepSpeed's")

    def state(self) -> list[Tensor]:
        return [self._scale]

    def drop(self) -> None:
        """The engine then clears `grad`, and leaves the learning rate's schedule where it is."""
        self._inner.overflow = True
        if self._is_scaled and not getattr(self._inner, "custom_loss_scaler", False):
            self._scaler().cur_scale = self._scale.item()  # a rollback may have changed it

    def abort(self) -> None:
        self.drop()


class _Bfloat16(_Update):
    needs = ("optimizer", "bf16_groups", "fp32_groups_gradients")

    def _parts(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        for pair in zip(self._inner.bf16_groups, self._inner.fp32_groups_gradients, strict=True):
            yield from zip(*pair, strict=True)


class _Zero12(_Update):
    is_sharded = True
    needs = ("optimizer", "params_in_partition", "averaged_gradients", "check_grad_overflow")

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self.frees_gradients = not self._inner.cpu_offload

    def _parts(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        zero = self._inner
        if zero.cpu_offload:
            getattr(zero, "_wait_for_offload_copies", bool)()
        for index, parameters in enumerate(zero.params_in_partition):
            if zero.cpu_offload:
                flat = zero.single_partition_of_fp32_groups[index].grad
                places = (zero.grad_position[zero.get_param_id(p)][2:] for p in parameters)
                parts = [flat.narrow(0, *place) for place in places]
            else:
                parts = zero.averaged_gradients.get(index) or []
                parts = [part for part in parts if "_zero_padding" not in vars(part)]
            yield from zip(parameters, parts, strict=False)  # the last may be padding too

    def drop(self) -> None:
        """Its cleaning up is in the middle of its `step`, so it is told of an overflow."""
        zero = self._inner
        checks, zero.check_grad_overflow = zero.check_grad_overflow, True
        zero.has_overflow = zero._update_scale = lambda *_, **__: True
        try:
            zero.__class__.step(zero)
        finally:
            zero.check_grad_overflow = checks
            del zero.has_overflow, zero._update_scale
        super().drop()


class _Zero3(_Update):
    is_sharded = True
    needs = ("optimizer", "fp16_groups", "averaged_gradients", "_overflow_clean_up", "_pre_step")

    def _masters(self) -> list[Tensor]:
        """Their padding is unwritten memory, where a NaN must not pass for damage."""
        masters = list(self._inner.fp32_partitioned_groups_flat)
        for master, parameters in zip(masters, self._inner.fp16_groups, strict=True):
            parts = master.detach().split([p.partition_numel() for p in parameters])
            for part, parameter in zip(parts, parameters, strict=True):
                part[_extent_of(parameter)[2] :].nan_to_num_(0, 0, 0)
        return masters

    def _parts(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        zero = self._inner
        for index, parameters in enumerate(zero.fp16_groups):
            if zero.offload_optimizer:
                flat = zero.fp32_partitioned_groups_flat[index].grad
                parts = flat.split([parameter.partition_numel() for parameter in parameters])
            else:
                parts = zero.averaged_gradients.get(index) or []
            yield from zip(parameters, parts, strict=False)

    def drop(self) -> None:
        zero = self._inner
        for gradient in (*self.gradients()[1], zero.grad_partitions_flat_buffer):
            gradient.zero_()  # a parameter that the next step leaves out would keep its part
        zero._pre_step()
        zero._partition_all_parameters()
        zero._overflow_clean_up(zero.loss_scale)
        zero.invalidate_secondary_tensor()
        super().drop()


_UPDATES = {
    "FP16_Optimizer": _Update,
    "FP16_UnfusedOptimizer": _Update,
    "BF16_Optimizer": _Bfloat16,
    "DeepSpeedZeroOptimizer": _Zero12,
    "DeepSpeedZeroOptimizer_Stage3": _Zero3,
}


class DeepSpeed(Adapter):
    def __init__(self) -> None:
        self._engine: Callable[[], Any] = lambda: None  # weak, since it holds the model
        self._errors: list[BaseException] | None = None  # while the engine steps

    def meet(self, watch: Watch, wrapper: Any) -> None:
        engines = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ())
        if not isinstance(wrapper, engines) or wrapper is self._engine():
            return
        engine: Any = wrapper
        if set(map(id, watch.parameters())).isdisjoint(map(id, engine.module.parameters())):
            return
        self._engine = weakref.ref(engine)
        if (inner := engine.basic_optimizer) is None:
            return  # it only evaluates
        watch.adopt([])
        if not (version := sys.modules["deepspeed"].__version__).startswith(_KNOWN_VERSION):
            note_unknown(watch, "DeepSpeed", version, guards=True)
        wrap = partial(wrap_method, watch.undo)
        for name, around in (
            ("step", self._run_step),
            ("_take_model_step", self._run_update),
            ("_backward_epilogue", run_unnoted),
            ("allreduce_gradients", run_unnoted),
        ):
            if hasattr(type(engine), name) and name not in vars(engine):
                wrap(engine, name, around)
        if watch.settings.skips_spikes and hasattr(type(engine), "clip_fp32_gradients"):
            wrap(engine, "clip_fp32_gradients", _run_clip)
        if (optimizer := engine.optimizer) is inner and isinstance(inner, Optimizer):
            return  # torch's hooks see all that there is
        if (kind := _kind_of_update(watch, engine)) is not None:
            update = kind(engine)
            watch.adopt([update.optimizer, *filter(Optimizer.__instancecheck__, [inner])])
            wrap(optimizer, "step", partial(_run_optimizer, update))
            if update.scale() is not None and hasattr(type(optimizer), "scale_if_loss"):
                wrap(
                    optimizer,
                    "scale_if_loss",
                    lambda *args: run_scaling(update.scale() or 1, *args),
                )

    def _run_step(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """An error waits until the engine has counted the step, or accumulation would slip."""
        self._errors = []
        try:
            result = run_unnoted(original, *args, **kwargs)
            if self._errors:
                raise self._errors.pop()
            return result
        finally:
            self._errors = None

    def _run_update(
        self, original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            return original(engine, *args, **kwargs)
        except Exception as error:
            if not is_meant(error):
                raise
            engine.optimizer.zero_grad()
            if self._errors is None:
                raise
            self._errors.append(error)
            return None

    def voters(self, model: nn.Module) -> list[Any]:
        return [] if self._engine() is None else [distributed.group.WORLD]

    def link(self, module: nn.Module) -> Link | None:
        engine = self._engine()
        if engine is None or not engine.pipeline_parallelism or unwrap(engine) is not module:
            return None
        return Link(earlier=not engine.is_first_stage(), later=not engine.is_last_stage())

    def shards(self, model: nn.Module) -> list[Shard]:
        managed = self._engine() is not None
        found = whole_weights(model, lambda p: managed or "ds_tensor" in vars(p))
        return [_partition_of(s) if "ds_tensor" in vars(s.parameter) else s for s in found]

    def stored(self, model: nn.Module) -> dict[int, Tensor]:
        parameters = model.parameters() if "deepspeed" in sys.modules else ()
        return {id(p): _part_of(p) for p in parameters if "ds_tensor" in vars(p)}

    def owns(self, hook: object) -> bool:
        return comes_from(hook, "deepspeed.")

    def obstacle(self, model: nn.Module, *, backward_of_round: int | None) -> str | None:
        for part in (vars(p).get("ds_tensor") for p in model.parameters()):
            if hasattr(part, "ds_quant_scale") or getattr(part, "final_location", None) == "nvme":
                return "DeepSpeed keeps its weights quantized, or on NVMe"
        return None


def _kind_of_update(watch: Watch, engine: Any) -> type[_Update] | None:
    optimizer = engine.optimizer
    kind = _UPDATES.get(type(optimizer).__name__)
    if kind is None or not all(hasattr(optimizer, name) for name in kind.needs):
        note_unknown(watch, "DeepSpeed", f"with this {type(optimizer).__name__}", guards=False)
        return None
    for attribute, mode in (_UNREADABLE | _UNTESTED).items():
        if vars(engine).get(attribute) or vars(optimizer).get(attribute):
            note_unknown(watch, "DeepSpeed", f"with {mode}", guards=attribute in _UNTESTED)
            kind = kind if attribute in _UNTESTED else None
    return kind


def _run_clip(original: Callable[..., Any], engine: Any) -> Any:
    """Without ZeRO it clips ahead of the optimizer's step, and keeps the norm to itself."""
    if gradients := gradients_of(engine.module.parameters()):
        norm = nn.utils.get_total_norm(gradients)
        handover.offer_clip(gradients, norm, float(engine.gradient_clipping()))
    return original(engine)


def _run_optimizer(
    update: _Update, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with guarded(update) as goes_ahead:
        return original(*args, **kwargs) if goes_ahead else None


def _extent_of(parameter: Any) -> tuple[Any, int, int]:
    """The group, where this rank's part of the flattened weight starts, and how much of the weight
    is left from there. All parts are equally long, so the last have padding."""
    group: Any = parameter.ds_process_group or distributed.group.WORLD
    start = group.rank() * parameter.ds_tensor.ds_numel
    return group, start, max(0, parameter.ds_numel - start)


def _part_of(parameter: Any) -> Tensor:
    part, left = parameter.ds_tensor, _extent_of(parameter)[2]
    return cast(Tensor, part if left >= part.numel() else part.detach()[:left])


def _partition_of(shard: Shard) -> Shard:
    parameter: Any = shard.parameter
    group, start, _ = _extent_of(parameter)
    local = _part_of(parameter).detach()
    return shard._replace(local=local, shape=parameter.ds_shape, group=group, start=start)
