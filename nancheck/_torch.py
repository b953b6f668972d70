"""Every private torch name that nancheck relies on, so that an upgrade breaks one file."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._library.effects import EffectType
from torch.amp.grad_scaler import OptState
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

Function = TypeVar("Function", bound=Callable[..., Any])
Operator = Any  # a torch._ops.OpOverload

LIBRARY_PATH = torch._C.__file__

# Tensors

without_torch_function = torch._C.DisableTorchFunction
negated_view = torch._neg_view
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
in_func_transform = torch._C._are_functorch_transforms_active
is_func_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
is_functional = torch._is_functional_tensor


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def any_dtensor(tensors: Iterable[object]) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    if module is None:
        return False
    return any(issubclass(kind, module.DTensor) for kind in set(map(type, tensors)))


def local_shard(tensor: Any) -> Tensor:
    shard: Tensor = tensor._local_tensor
    return shard


def is_lazy_zero(tensor: Tensor) -> bool:
    return tensor._is_zerotensor()


def stored_values(sparse: Tensor) -> Tensor:
    """The values of a COO tensor, duplicates not summed."""
    return sparse._values()


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def version(tensor: Tensor) -> int | None:
    """The count of in-place writes; inference tensors keep none."""
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, value: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (value,))


# Autograd

current_node: Callable[[], Node | None] = torch._C._current_autograd_node
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]
ENGINE_CODE = torch.autograd.graph._engine_run_backward.__code__
FUNCTIONAL_CALL_CODE = torch.nn.utils.stateless._functional_call.__code__
CLIP_HELPERS = ("_get_total_norm", "_clip_grads_with_norm_")


backward_number: Callable[[], int] = torch._C._current_graph_task_id  # -1 outside one


def in_backward() -> bool:
    return backward_number() != -1


def in_function_forward() -> bool:
    """Only Function.apply and inference mode switch forward-mode differentiation off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


# Their Functions talk to other processes in backward, or can run only once.
UNREPEATABLE_MODULES = ("torch.nn.parallel", "torch.distributed", "torch._functorch")


def function_of(context: Any) -> Any:
    return context._forward_cls


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def accumulation_hooks(tensor: Tensor) -> dict[Any, Any]:
    return tensor._post_accumulate_grad_hooks or {}


def without_saved_tensor_hooks() -> AbstractContextManager[Any]:
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


# Function modes


def _pop_modes() -> list[Any]:
    """Empty the stack; the result lists it bottom first."""
    count = torch._C._len_torch_function_stack()
    return [torch._C._pop_torch_function_stack() for _ in range(count)][::-1]


def insert_mode(mode: TorchFunctionMode) -> None:
    """Put a mode under all others, since they leave by popping the top of the stack."""
    modes = [other for other in _pop_modes() if other is not mode]
    # Unlike `with torch.device`, set_default_device leaves from the bottom, and must stay there.
    default = (
        bool(modes) and isinstance(modes[0], DeviceContext) and hasattr(modes[0], "old_device")
    )
    modes.insert(int(default), mode)
    for other in modes:
        torch._C._push_on_torch_function_stack(other)


def remove_mode(mode: TorchFunctionMode) -> bool:
    """Take a mode off this thread's stack, and say whether it was there."""
    modes = _pop_modes()
    for other in modes:
        if other is not mode:
            torch._C._push_on_torch_function_stack(other)
    return mode in modes


# Operators


def operator_name(operator: Operator) -> str:
    return str(operator.overloadpacket.__name__).strip("_")


def arguments_of(
    operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[str, Any, bool]]:
    """Yield each argument's name, its value, and whether the schema says it is written to."""
    for position, argument in enumerate(operator._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(argument.name)
        yield argument.name, value, argument.is_write


class DispatchMode(TorchDispatchMode):
    """For use under `running_eagerly`, which spares importing the compiler to keep it out."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def keep_in_order(library: torch.library.Library, name: str) -> None:
    """The compiler then neither drops nor reorders an operator that returns nothing."""
    library._register_effectful_op(name, EffectType.ORDERED)


def below_autograd() -> AbstractContextManager[None]:
    return torch._C._AutoDispatchBelowAutograd()


# Modules

# Module.__call__ runs this attribute, if set, in place of the module's hooks and forward.
# Module.__getstate__ leaves it out, so copies and pickles do not inherit it.
CALL_OVERRIDE = "_compiled_call_impl"
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def plain_call(module: nn.Module) -> Callable[..., Any]:
    return module._call_impl


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The names of those that are not persistent."""
    return getattr(module, "_non_persistent_buffers_set", set())


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def attributes_that_scripting_ignores() -> list[str]:
    return torch.jit._recursive.ignored_attributes


def unwrap_compiled(module: nn.Module) -> nn.Module | None:
    children = module._modules  # a scripted module's have no `get`
    return children["_orig_mod"] if "_orig_mod" in children else None  # noqa: SIM401


# Tracing and compilation


_NO_HOOK = -1


def make_dynamo_call(module: nn.Module, wanted: bool) -> None:
    """Dynamo goes straight to `forward` unless it sees a hook. This flag, for a hook that does not
    exist, makes it go through `__call__`; nothing else reads it, so copies may keep it."""
    if wanted:
        module._forward_hooks_with_kwargs[_NO_HOOK] = True
    else:
        module._forward_hooks_with_kwargs.pop(_NO_HOOK, None)


def compiled_wrapper_class() -> Any:
    """None until something has imported the compiler, which takes a second."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return getattr(frames, "OptimizedModule", None)


def forget_code_compiled_for(types: set[type]) -> None:
    """A graph that was traced before a probe existed would never run it.

    Graphs are shared by all modules of a type, and their guards name that type by its address.
    """
    dynamo: Any = sys.modules.get("torch._dynamo")
    marks = [str(id(kind)) for kind in types]
    for reference in list(dynamo.convert_frame.input_codes.seen) if dynamo else ():
        if (code := reference()) is not None:
            entries = dynamo.eval_frame._debug_get_cache_entry_list(code)
            guards = "".join(str(entry.guard_manager) for entry in entries)
            if any(mark in guards for mark in marks):
                dynamo.eval_frame.reset_code(code)


def graph_takes_effects() -> bool:
    """Whether an operator that only has an effect may be added where Dynamo is tracing now.

    Not to an exported program, which must run without nancheck; nor inside vmap or any
    higher-order operator but checkpointing, which cannot run it.
    """
    if torch.compiler.is_exporting() or in_func_transform():
        return False
    translators = torch._dynamo.symbolic_convert
    tracer: Any = translators.InstructionTranslator.current_tx().output.current_tracer
    while tracer.parent is not None:
        if "checkpoint" not in str(tracer.source_target):
            return False
        tracer = tracer.parent
    return True


# Dynamo then calls it, and does not trace it. This is what assume_constant_result sets.
graph_takes_effects._dynamo_marked_constant = True  # type: ignore[attr-defined]


def leave_graph() -> None:
    """While Dynamo traces, end the graph here, so that what follows runs as Python."""
    torch._dynamo.graph_break()


def is_tracing() -> bool:
    """Whether tensors stand for a program being captured, rather than hold a run's values."""
    return (
        torch.compiler.is_compiling()
        or in_func_transform()
        or torch._C._get_tracing_state() is not None
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def _skip_frames(function: Function, callees: bool) -> Function:
    frames: Any = torch._C._dynamo.eval_frame
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def never_compiled(function: Function) -> Function:
    """Like torch.compiler.disable, with no cost per call and no import of the compiler."""
    return _skip_frames(function, callees=True)


def compiled_through(function: Function) -> Function:
    """The function itself runs eagerly; what it calls may still be compiled."""
    return _skip_frames(function, callees=False)


@compiled_through
def compiles_callees() -> bool:
    """Whether Dynamo would compile a function that is called from here."""
    frames: Any = torch._C._dynamo.eval_frame
    return frames.get_eval_frame_callback() is not None


def is_compiled_function(function: Callable[..., Any]) -> bool:
    return "_torchdynamo_orig_callable" in vars(function)


def running_eagerly() -> AbstractContextManager[Any]:
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
    return stance


# Ranks


def store_of(group: Any) -> Any:
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def collectives_so_far(group: Any) -> int:
    """Equal on all ranks that are at the same point. 0 on a back end that does not count."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def device_types_of(group: Any) -> list[str]:
    return [device.type for device in group._device_types]


def is_under_join(ddp: Any) -> bool:
    return bool(ddp._join_config.enable)


def group_of_join(join: Any) -> Any:
    return join._process_group if join._enable else None


def is_fsdp_hook(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Those before forward, and those after it."""
    return module._forward_pre_hooks, module._forward_hooks


def precision_of_fsdp(module: Any) -> Any:
    """The MixedPrecisionPolicy of a module that `fully_shard` was applied to."""
    return module._get_fsdp_state()._mp_policy


def is_ddp_sink(function: Any) -> bool:
    return function is torch.nn.parallel.distributed._DDPSink


# Optimizers


def step_pre_hooks(optimizer: Any) -> "OrderedDict[int, Callable[..., Any]]":
    """The optimizer's own, which run after the global ones."""
    hooks: OrderedDict[int, Callable[..., Any]] = optimizer._optimizer_step_pre_hooks
    return hooks


# GradScaler


def scale_of(scaler: torch.amp.GradScaler) -> Tensor | None:
    return scaler._scale if scaler.is_enabled() else None


def overflow_flags(scaler: torch.amp.GradScaler, optimizer: object) -> list[Tensor] | None:
    """What `unscale_` found for this optimizer, or None if its gradients are still scaled."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    if state is None or state["stage"] is OptState.READY:
        return None
    return list(state["found_inf_per_device"].values())


def set_overflow_flags(
    scaler: torch.amp.GradScaler, optimizer: object, flags: dict[torch.device, Tensor]
) -> None:
    scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = flags


def unscales_by_itself(optimizer: object) -> bool:
    """Fused optimizers take the scale and `found_inf`, and skip on the device."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def forget_unscaling(scaler: torch.amp.GradScaler, optimizer: object) -> None:
    """After an interrupted step, this allows `update` as well as the next `unscale_`."""
    states = scaler._per_optimizer_states
    for state in (states[id(optimizer)], *states.values()):
        state["stage"], state["found_inf_per_device"] = OptState.READY, _no_overflow(scaler)


def skip_without_backoff(scaler: torch.amp.GradScaler, optimizer: object) -> None:
    """Leave the scaler as after a step, but so that `update` changes nothing."""
    states = scaler._per_optimizer_states
    if scaler._growth_tracker is not None and not any("dropped" in s for s in states.values()):
        scaler._growth_tracker.sub_(1)  # `update` adds it again
    flags = _no_overflow(scaler)
    states[id(optimizer)].update(stage=OptState.STEPPED, found_inf_per_device=flags, dropped=True)


def _no_overflow(scaler: Any) -> dict[torch.device, Tensor]:
    return {scaler._scale.device: torch.zeros_like(scaler._scale)}


def scaler_state(scaler: torch.amp.GradScaler) -> list[Tensor]:
    return [tensor for tensor in (scaler._scale, scaler._growth_tracker) if tensor is not None]


# The command line

MODULE_CALL_CODE = nn.Module._wrapped_call_impl.__code__  # it reads CALL_OVERRIDE


def is_initialized(module: nn.Module) -> bool:
    """False until Module.__init__ has run, or unpickling has filled the module."""
    return "_modules" in vars(module)


# Dispatch modes that run beside a live step

ROOT_GRADIENT_CODE = torch.autograd._make_grads.__code__


def is_higher_order(operator: Operator) -> bool:
    return isinstance(operator, torch._ops.HigherOrderOperator)


def composite_kernel(operator: Operator) -> Callable[..., Any] | None:
    """Inference mode hands over whole operators, such as `linear`, that autograd takes apart."""
    keys, has = torch._C.DispatchKey, torch._C._dispatch_has_kernel_for_dispatch_key
    if operator.namespace != "aten" or not torch._C._dispatch_has_kernel(operator.name()):
        return None
    if not has(operator.name(), keys.CompositeImplicitAutograd) or has(operator.name(), keys.CPU):
        return None
    return lambda *args, **kwargs: operator._op_dk(keys.CompositeImplicitAutograd, *args, **kwargs)


def flatten_tree(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The leaves, and a function that builds the tree again. Dynamo can trace both."""
    leaves, shape = torch.utils._pytree.tree_flatten(tree)
    return leaves, lambda new: torch.utils._pytree.tree_unflatten(new, shape)


def scalar_arguments(
    operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[Any]:
    """Those that the schema takes as a Scalar or a Tensor; a number may stand for either."""
    pairs = zip(operator._schema.arguments, arguments_of(operator, args, kwargs), strict=True)
    kinds = ("number", "Optional[number]", "Tensor")
    return (value for argument, (_, value, _) in pairs if str(argument.type) in kinds)


def begins_optimizer_step(operator: Operator, args: tuple[Any, ...]) -> bool:
    """Every optimizer's step opens a range for the profiler, before any hook runs."""
    opens = getattr(operator, "namespace", None) == "profiler" and isinstance(args[0], str)
    return opens and args[0].startswith("Optimizer.step#")


def compile_backward_without_autocast() -> bool:
    """For the graph that Dynamo is tracing now. Its backward would otherwise be compiled under the
    forward's autocast, which casts down what a float32 region saved; eager code does not do that.
    """
    output: Any = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
    config: Any = torch._functorch.config
    unchosen: bool = config.backward_pass_autocast == "same_as_forward"
    if unchosen and "call_user_compiler" not in vars(output):
        without = config.patch(backward_pass_autocast="off")
        output.call_user_compiler = without(output.call_user_compiler)
    return unchosen


compile_backward_without_autocast._dynamo_marked_constant = True  # type: ignore[attr-defined]

# Inside a dispatch mode, autocast is off. This shows the state in which the operator was called.
as_at_the_call = torch._C._RestorePythonTLSSnapshot  # type: ignore[attr-defined]


# CUDA


def cuda_stream_handle(index: int) -> int:
    """The current stream's cudaStream_t, without the Stream object that costs microseconds."""
    return torch._C._cuda_getCurrentRawStream(index)


@contextmanager
def unobserved() -> Iterator[None]:
    """No mode or transform sees, or wraps, what is done here with plain tensors."""
    with without_torch_function(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield
