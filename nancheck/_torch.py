"""Every private torch name that nancheck relies on.

One that a new torch has moved costs one feature and one warning. A stand-in takes its place.
"""

import logging
import math
import pkgutil
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from itertools import islice
from operator import attrgetter, methodcaller
from types import CellType, FrameType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Function = TypeVar("Function", bound=Callable[..., Any])
Operator = Any  # a torch._ops.OpOverload

REPLAY = "replay a step to name the operation"
OUTSIDE = "follow the code outside the model"
_BACKWARD = "tell backward from forward"
_MODULES = "record modules"
_COMPILED = "watch compiled code"
_TRANSFORMS = "stand aside while a program is traced or transformed"
_FRUGAL = "keep a replay within the step's own memory"
_OTHER_DEVICES = "measure and scale tensors without its kernels"

lost: dict[str, str] = {}  # the warning for each feature


def _lose(feature: str, error: Exception) -> None:
    if feature not in lost:
        lost[feature] = (
            f"nancheck cannot {feature} with torch {torch.__version__}, which has moved a private "
            f"name ({error}). Upgrade nancheck, or report this."
        )
        logging.getLogger("nancheck").warning("%s", lost[feature])


def _private(path: str, feature: str, stand_in: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(f"torch.{path}")
    except (AttributeError, ImportError) as error:
        _lose(feature, error)
        return stand_in


def _needed_to(feature: str, stand_in: Any = None) -> Callable[[Function], Function]:
    """For a function that meets private names only when it runs."""

    def decorate(function: Any) -> Any:
        @wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError) as error:
                _lose(feature, error)
                return stand_in

        return guarded

    return decorate


def _never(*args: Any) -> None:
    return None


def _code_of(path: str, feature: str) -> Any:
    return _private(f"{path}.__code__", feature)


# Tensors

LIBRARY_PATH = torch._C.__file__
without_torch_function = _private("_C.DisableTorchFunction", OUTSIDE, nullcontext)
negated_view = _private("_neg_view", _OTHER_DEVICES)
foreach_mul = _private("_foreach_mul", "copy buffers together", lambda ts, n: [t * n for t in ts])
foreach_mul_ = _private("_foreach_mul_", _OTHER_DEVICES)
foreach_norm = _private("_foreach_norm", _OTHER_DEVICES)
in_func_transform = _private("_C._are_functorch_transforms_active", _TRANSFORMS, _never)
is_func_wrapper = _private("_C._functorch.is_functorch_wrapped_tensor", _TRANSFORMS, _never)
is_batched = _private("_C._functorch.is_legacy_batchedtensor", _TRANSFORMS, _never)
is_functional = _private("_is_functional_tensor", _TRANSFORMS, _never)
is_lazy_zero = _private("Tensor._is_zerotensor", _TRANSFORMS, _never)
_FakeTensor = _private("_subclasses.FakeTensor", _TRANSFORMS, ())
local_shard: Callable[[Any], Tensor] = attrgetter("_local_tensor")
stored_values: Callable[[Tensor], Tensor] = methodcaller("_values")  # COO, duplicates not summed
jagged_values: Callable[[Tensor], Tensor] = attrgetter("_values")
generator_id: Callable[[torch.Generator], int] = attrgetter("_cdata")  # whichever object wraps it
view_base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
_set_versions = _private("_C._autograd._unsafe_set_version_counter", REPLAY)
_without_dispatch = _private("_C._DisableTorchDispatch", _TRANSFORMS, nullcontext)
_without_transforms = _private("_C._DisableFuncTorch", _TRANSFORMS, nullcontext)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, _FakeTensor)


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def any_dtensor(tensors: Iterable[object]) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any(
        issubclass(k, module.DTensor) for k in set(map(type, tensors))
    )


def awaited(tensor: Tensor) -> Tensor:
    """The result of a functional collective, once that has arrived."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    waits = module is not None and isinstance(tensor, module.AsyncCollectiveTensor)
    return tensor.trigger_wait() if waits else tensor  # type: ignore[attr-defined]


def held_by(wrapper: Any) -> list[Tensor]:
    flatten = getattr(wrapper, "__tensor_flatten__", None)
    held = (
        vars(wrapper).values() if flatten is None else (getattr(wrapper, n) for n in flatten()[0])
    )
    return [value for value in held if isinstance(value, Tensor) and value is not wrapper]


def version(tensor: Tensor) -> int | None:
    """The count of in-place writes; inference tensors keep none."""
    return None if tensor.is_inference() else tensor._version


write_count: Callable[[Tensor], int] = attrgetter("_version")  # `version`, with no Python call


def set_version(tensor: Tensor, value: int) -> None:
    _set_versions((tensor,), (value,))


@_needed_to(_FRUGAL, math.nan)
def holders_in_torch(tensor: Tensor) -> int:
    """Such as a collective that is under way."""
    return int(tensor._use_count())  # type: ignore[attr-defined]


@_needed_to(_FRUGAL, -1)
def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many there are, be they views or not."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


@contextmanager
def unobserved() -> Iterator[None]:
    """No mode or transform sees, or wraps, what is done here with plain tensors."""
    with without_torch_function(), _without_dispatch(), _without_transforms():
        yield


def cuda_stream_handle(index: int) -> int:
    """The current stream's cudaStream_t, without the Stream object that costs microseconds."""
    if hasattr(torch._C, "_cuda_getCurrentRawStream"):
        return torch._C._cuda_getCurrentRawStream(index)
    return int(torch.cuda.current_stream(index).cuda_stream)


# Autograd

current_node = _private("_C._current_autograd_node", REPLAY, _never)
next_node_number: Callable[[], int] = _private("autograd._get_sequence_nr", REPLAY, int)
node_number: Callable[[Any], int] = methodcaller("_sequence_nr")
function_of: Callable[[Any], Any] = attrgetter("_forward_cls")  # of a Function's context
backward_number: Callable[[], int] = _private("_C._current_graph_task_id", _BACKWARD, lambda: -1)
has_forward_mode = _private("_C._is_fwd_grad_enabled", "name custom Functions", lambda: True)
_saved_tensor_hooks = _private("_C._autograd._top_saved_tensors_default_hooks", REPLAY, _never)
ENGINE_CODE = _code_of("autograd.graph._engine_run_backward", REPLAY)
ROOT_GRADIENT_CODE = _code_of("autograd._make_grads", "find the loss in detect_anomaly")
FUNCTIONAL_CALL_CODE = _code_of("nn.utils.stateless._functional_call", "notice functional_call")
TOTAL_NORM = "_get_total_norm"  # in torch.nn.utils.clip_grad
CLIP_WITH_NORM = "_clip_grads_with_norm_"  # likewise
_private(f"nn.utils.clip_grad.{TOTAL_NORM}", "measure gradients before torch clips them")
# Their Functions talk to other processes in backward, or can run only once.
UNREPEATABLE_MODULES = (
    "torch.nn.parallel",
    "torch._functorch",
    *(f"torch.distributed.{part}" for part in ("fsdp", "_composable", "algorithms")),
)


set_grad_enabled = _private("_C._set_grad_enabled", "copy buffers together", torch.set_grad_enabled)


def in_backward() -> bool:
    return backward_number() != -1


def in_function_forward() -> bool:
    """Only Function.apply and inference mode switch forward-mode differentiation off."""
    return not has_forward_mode() and not torch.is_inference_mode_enabled()


def accumulation_hooks(tensor: Tensor) -> dict[Any, Any]:
    return tensor._post_accumulate_grad_hooks or {}


def without_saved_tensor_hooks() -> AbstractContextManager[Any]:
    if _saved_tensor_hooks(True) is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


# Operators and dispatch modes

below_autograd = _private("_C._AutoDispatchBelowAutograd", "run its operators under autograd")
# Inside a dispatch mode, autocast is off. This shows the state in which the operator was called.
as_at_the_call = _private("_C._RestorePythonTLSSnapshot", REPLAY, nullcontext)
_HigherOrderOperator = _private("_ops.HigherOrderOperator", REPLAY, ())
if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = _private("utils._python_dispatch.TorchDispatchMode", REPLAY, object)


class DispatchMode(TorchDispatchMode):
    """For use under `running_eagerly`, which spares importing the compiler to keep it out."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


_HIDING = "keep its own operations from dispatch modes"
count_dispatch_modes = _private("_C._len_torch_dispatch_stack", _HIDING, int)


@_needed_to(_HIDING)
def pop_users_modes() -> list[Any]:
    """Ours stay, and so do those with which torch traces a program."""
    modes = []
    while count := count_dispatch_modes():
        top: Any = torch._C._get_dispatch_stack_at(count - 1)
        if isinstance(top, DispatchMode) or hasattr(top, "_mode_key"):
            break
        modes.append(torch._C._pop_torch_dispatch_stack(None))
    return modes


def push_modes(modes: list[Any]) -> None:
    for mode in reversed(modes):
        torch._C._push_on_torch_dispatch_stack(mode)


def operator_name(operator: Operator) -> str:
    return str(operator.overloadpacket.__name__).strip("_")


def arguments_of(
    operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[str, Any, bool]]:
    """Yield each argument's name, its value, and whether the schema says it is written to."""
    for position, argument in enumerate(operator._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(argument.name)
        yield argument.name, value, argument.is_write


def scalar_arguments(
    operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[Any]:
    """Those that the schema takes as a Scalar or a Tensor; a number may stand for either."""
    pairs = zip(operator._schema.arguments, arguments_of(operator, args, kwargs), strict=True)
    kinds = ("number", "Optional[number]", "Tensor")
    return (value for argument, (_, value, _) in pairs if str(argument.type) in kinds)


def is_higher_order(operator: Operator) -> bool:
    return isinstance(operator, _HigherOrderOperator)


OPENS_RANGE = _private("ops.profiler._record_function_enter_new", OUTSIDE)


CLOSES_RANGE = _private("ops.profiler._record_function_exit._RecordFunction", OUTSIDE)
kernel_of: Callable[[Operator], Any] = attrgetter("_op")  # past the checks in its `__call__`


def begins_optimizer_step(operator: Operator, args: tuple[Any, ...]) -> bool:
    """Every optimizer's step opens a range for the profiler, before any hook runs."""
    opens = getattr(operator, "namespace", None) == "profiler" and isinstance(args[0], str)
    return opens and args[0].startswith("Optimizer.step#")


@_needed_to("look inside operators in inference mode")
def composite_kernel(operator: Operator) -> Callable[..., Any] | None:
    """Inference mode hands over whole operators, such as `linear`, that autograd takes apart."""
    keys, has = torch._C.DispatchKey, torch._C._dispatch_has_kernel_for_dispatch_key
    if operator.namespace != "aten" or not torch._C._dispatch_has_kernel(operator.name()):
        return None
    if not has(operator.name(), keys.CompositeImplicitAutograd) or has(operator.name(), keys.CPU):
        return None
    return lambda *args, **kwargs: operator._op_dk(keys.CompositeImplicitAutograd, *args, **kwargs)


@_needed_to(_COMPILED)
def keep_in_order(library: torch.library.Library, name: str) -> None:
    """The compiler then neither drops nor reorders an operator that returns nothing."""
    from torch._library.effects import EffectType

    library._register_effectful_op(name, EffectType.ORDERED)


def flatten_tree(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The leaves, and a function that builds the tree again. Dynamo can trace both."""
    leaves, shape = torch.utils._pytree.tree_flatten(tree)
    return leaves, lambda new: torch.utils._pytree.tree_unflatten(new, shape)


# Modules

# Module.__call__ runs this attribute, if set, in place of the module's hooks and forward.
# Module.__getstate__ leaves it out, so copies and pickles do not inherit it.
CALL_OVERRIDE = "_compiled_call_impl"
CALLED_FORWARD = "forward_call"  # a local variable of `Module._call_impl`
_private(f"nn.Module.{CALL_OVERRIDE}", _MODULES)
MODULE_CALL_CODE = _code_of("nn.Module._wrapped_call_impl", "find models under `nancheck run`")
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
IGNORED_BY_SCRIPTING = _private("jit._recursive.ignored_attributes", "let models be scripted", [])
STORAGE_TAGGERS = _private("serialization._package_registry", "notice torch.save", [])
# Those before forward, and those after it.
forward_hooks: Callable[[nn.Module], Any] = attrgetter("_forward_pre_hooks", "_forward_hooks")


# Of parameters, hooks and so on.
MODULE_TABLES = frozenset([*vars(nn.Module()), CALL_OVERRIDE]) - {"training"}
PLAIN_CALL = sys.intern("_call_impl")


def plain_call(module: nn.Module) -> Callable[..., Any]:
    return module._call_impl


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The names of those that are not persistent."""
    return getattr(module, "_non_persistent_buffers_set", set())


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


buffers_and_children: Callable[[nn.Module], tuple[Any, Any]] = attrgetter("_buffers", "_modules")


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


parameter_table = attrgetter("_parameters")  # the same with no Python call, but Dynamo refuses it


def parameters_among(attributes: dict[str, Any]) -> dict[str, Any]:
    """Those of a module with this `__dict__`. A scripted one's are left out."""
    parameters = attributes.get("_parameters")
    return parameters if isinstance(parameters, dict) else {}


def has_expanded_weights(module: nn.Module) -> bool:
    """Those for per-sample gradients, which raise when they are so much as looked at."""
    return any(type(weight).__name__ == "ExpandedWeight" for weight in module.parameters())


def is_initialized(module: nn.Module) -> bool:
    """False until Module.__init__ has run, or unpickling has filled the module."""
    return "_modules" in vars(module)


def unwrap_compiled(module: nn.Module) -> nn.Module | None:
    children = vars(module).get("_modules", ())  # a scripted module's have no `get`
    return children["_orig_mod"] if "_orig_mod" in children else None  # noqa: SIM401


# Tracing and compilation

_NO_HOOK = -1
jit_trace = _private("_C._get_tracing_state", _TRANSFORMS, _never)
_is_fx_tracing = _private("fx._symbolic_trace.is_fx_symbolic_tracing", _TRANSFORMS, _never)
_MODULE_CALL = nn.Module.__call__  # which fx replaces while it traces
_COMPILER = vars(torch.compiler)  # `is_compiling` takes two calls to read its flag
_private("compiler._is_compiling_flag", _TRANSFORMS)
_FAKE = _private("_C._TorchDispatchModeKey.FAKE", _TRANSFORMS)
_PROXY = _private("_C._TorchDispatchModeKey.PROXY", _TRANSFORMS)
_dispatch_mode = _private("_C._get_dispatch_mode", _TRANSFORMS)
frame_callback = _private("_C._dynamo.eval_frame.get_eval_frame_callback", _COMPILED, _never)


def is_tracing() -> bool:
    """Whether tensors stand for a program being captured, rather than hold a run's values."""
    return bool(
        torch.compiler.is_dynamo_compiling()
        or _COMPILER.get("_is_compiling_flag")
        or in_func_transform()
        or jit_trace() is not None
        or (nn.Module.__call__ is not _MODULE_CALL and _is_fx_tracing())
        or (_TRANSFORMS not in lost and (_dispatch_mode(_FAKE) or _dispatch_mode(_PROXY)))
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@_needed_to(_COMPILED)
def make_dynamo_call(module: nn.Module, wanted: bool) -> None:
    """Dynamo goes straight to `forward` unless it sees a hook. This flag, for a hook that does not
    exist, makes it go through `__call__`; nothing else reads it, so copies may keep it."""
    if wanted:
        module._forward_hooks_with_kwargs[_NO_HOOK] = True
    else:
        module._forward_hooks_with_kwargs.pop(_NO_HOOK, None)


@_needed_to("reach code that was compiled earlier")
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


def called_while_tracing(function: Function) -> Function:
    """Dynamo calls it, and does not trace it. This is what assume_constant_result sets."""
    guarded = _needed_to(_COMPILED, False)(function)
    vars(guarded)["_dynamo_marked_constant"] = True
    return guarded


def _graph_being_traced() -> Any:
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output


@called_while_tracing
def graph_takes_effects() -> bool:
    """Whether an operator that only has an effect may be added where Dynamo is tracing now.

    Not to an exported program, which must run without nancheck; nor inside vmap or any
    higher-order operator but checkpointing, which cannot run it.
    """
    if torch.compiler.is_exporting() or in_func_transform():
        return False
    tracer = _graph_being_traced().current_tracer
    while tracer.parent is not None:
        if "checkpoint" not in str(tracer.source_target):
            return False
        tracer = tracer.parent
    return True


@called_while_tracing
def compile_backward_without_autocast() -> bool:
    """For the graph that Dynamo is tracing now. Its backward would otherwise be compiled under the
    forward's autocast, which casts down what a float32 region saved; eager code does not do that.
    """
    output = _graph_being_traced()
    config: Any = torch._functorch.config
    unchosen: bool = config.backward_pass_autocast == "same_as_forward"
    if unchosen and "nancheck_without_autocast" not in vars(output):
        output.nancheck_without_autocast = True
        without = config.patch(backward_pass_autocast="off")
        output.call_user_compiler = without(output.call_user_compiler)
    return unchosen


def before_compiling(callback: Callable[[Any], None]) -> None:
    """Dynamo calls it before it looks at the function modes. `reset` makes it forget."""
    handler = getattr(sys.modules.get("torch._dynamo"), "callback_handler", None)
    if handler is not None and callback not in handler.start_callbacks:
        handler.register_start_callback(callback)


def wrap_backend(around: Callable[..., Any]) -> bool:
    """For the graph that Dynamo is tracing now. `around` takes the back end, whether that rounds
    after each operation, the graph and its inputs. False if the graph will run without it."""
    output = _graph_being_traced()
    name = getattr(output.compiler_fn, "__name__", "")
    if output.export or output.package is not None or name == "fullgraph_compiler":
        return False
    if "nancheck_wrapped" not in vars(output):
        output.nancheck_wrapped, is_eager = True, name in ("eager", "aot_eager")
        output.call_user_compiler = partial(around, output.call_user_compiler, is_eager)
    return True


def example_of(node: Any) -> Any:
    """The fake tensor of a node in Dynamo's graph, as it was at the graph's end."""
    return node.meta.get("example_value")


def likely_bytes(example: Tensor) -> float:
    """A dynamic size counts as what it was first, with no guard on that."""
    count: Any = example.numel()
    hint = count if isinstance(count, int) else count.node.hint
    return math.inf if hint is None else int(hint) * example.element_size()


@_needed_to(_COMPILED)
def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def leave_graph() -> None:
    """While Dynamo traces, end the graph here, so that what follows runs as Python."""
    torch._dynamo.graph_break()


@_needed_to(_COMPILED)
def _skip_frames(function: Callable[..., Any], callees: bool) -> None:
    frames: Any = torch._C._dynamo.eval_frame
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)


def never_compiled(function: Function) -> Function:
    """Like torch.compiler.disable, with no cost per call and no import of the compiler."""
    _skip_frames(function, callees=True)
    return function


def compiled_through(function: Function) -> Function:
    """The function itself runs eagerly; what it calls may still be compiled."""
    _skip_frames(function, callees=False)
    return function


@compiled_through
def compiles_callees() -> bool:
    """Whether Dynamo would compile a function that is called from here."""
    return frame_callback() is not None


def is_compiled_function(function: Callable[..., Any]) -> bool:
    return "_torchdynamo_orig_callable" in vars(function)


def runs_compiled_code(frame: FrameType) -> bool:
    """Whether it is that of what `torch.compile` returns, even if that now runs eagerly."""
    code = frame.f_code
    is_dynamos = code.co_filename.endswith("eval_frame.py")
    return is_dynamos and code.co_name == "compile_wrapper"


def inductor_draws() -> bool:
    """Whether code may have been compiled that computes its own random numbers."""
    config = getattr(sys.modules.get("torch._inductor.compile_fx"), "config", None)
    return config is not None and not config.fallback_random


def running_eagerly() -> Any:
    imported = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if imported else nullcontext()


# Function modes

count_modes = _private("_C._len_torch_function_stack", OUTSIDE, int)
_pop_mode = _private("_C._pop_torch_function_stack", OUTSIDE)
_push_mode = _private("_C._push_on_torch_function_stack", OUTSIDE)


@never_compiled
def switch_mode(mode: TorchFunctionMode, on: bool) -> bool:
    """Return whether it was on. It goes under all others, which leave by popping the top."""
    count = 0 if OUTSIDE in lost else count_modes()
    if not (count or on) or OUTSIDE in lost:
        return False
    others: list[Any] = []
    for _ in range(count):
        if (other := _pop_mode()) is not mode:
            others.insert(0, other)
    was_on = len(others) < count
    if on:
        # Unlike `with torch.device`, set_default_device leaves from the bottom, so it stays there.
        others.insert(bool(others) and hasattr(others[0], "old_device"), mode)
    for other in others:
        _push_mode(other)
    return was_on


# Data

LOADER_RANGE = "enumerate(DataLoader)"  # in the profiler
NEXT_BATCH = "_next_data"  # a method of a DataLoader's iterator


# Ranks

DDP_SINK = _private("nn.parallel.distributed._DDPSink", "replay a loss under DDP")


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


@_needed_to("follow Join", False)
def is_under_join(ddp: Any) -> bool:
    return bool(ddp._join_config.enable)


def group_of_join(join: Any) -> Any:
    return join._process_group if join._enable else None


def precision_of_fsdp(module: Any) -> Any:
    """The MixedPrecisionPolicy of a module that `fully_shard` was applied to."""
    return module._get_fsdp_state()._mp_policy


# Optimizers and GradScaler

UNSCALE_METHOD = "_unscale_grads_"
CHECK_METHOD = "_check_inf_per_device"
STATE_DICT_HOOKS = "_optimizer_state_dict_post_hooks"


def step_pre_hooks(optimizer: Any) -> "OrderedDict[int, Callable[..., Any]]":
    """The optimizer's own, which run after the global ones."""
    try:
        return optimizer._optimizer_step_pre_hooks  # type: ignore[no-any-return]
    except AttributeError as error:
        _lose("wait for an optimizer's own hooks", error)
        return OrderedDict()


@_needed_to("queue an update before its check is read", True)
def has_other_post_hooks(optimizer: Any) -> bool:
    """Any that is not nancheck's."""
    module: Any = sys.modules["torch.optim.optimizer"]
    tables = optimizer._optimizer_step_post_hooks, module._global_optimizer_post_hooks
    origins = (str(getattr(hook, "__module__", "")) for table in tables for hook in table.values())
    return not all(origin.startswith("nancheck.") for origin in origins)


_STEP_WRAPPER = _code_of("optim.Optimizer.profile_hook_step", "leave out a custom optimizer's step")


def step_cell(optimizer: object) -> CellType | None:
    """Where the wrapper that runs the step hooks keeps the `step` that it is about to call."""
    step: Any = getattr(type(optimizer), "step", None)
    while step is not None and _STEP_WRAPPER is not None:
        code = getattr(step, "__code__", None)
        if code is not None and code in _STEP_WRAPPER.co_consts and "func" in code.co_freevars:
            cell: CellType = step.__closure__[code.co_freevars.index("func")]
            return cell
        step = getattr(step, "__wrapped__", None)
    return None


def is_making_empty_state() -> bool:
    """Torch's distributed checkpoint does that with a step on zero gradients."""
    frames = islice(traceback.walk_stack(sys._getframe()), 16)
    return any(frame.f_code.co_name == "_init_optim_state" for frame, _ in frames)


def is_in_step_of(optimizer: object) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and _STEP_WRAPPER is not None:
        if frame.f_code in _STEP_WRAPPER.co_consts and frame.f_locals.get("self") is optimizer:
            return True
        frame = frame.f_back
    return False


def unscales_by_itself(optimizer: object) -> bool:
    """Fused optimizers take the scale and `found_inf`, and skip on the device."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def scale_of(scaler: torch.amp.GradScaler) -> Tensor | None:
    return scaler._scale if scaler.is_enabled() else None


def scaler_state(scaler: torch.amp.GradScaler) -> list[Tensor]:
    return [tensor for tensor in (scaler._scale, scaler._growth_tracker) if tensor is not None]


def overflow_flags(scaler: torch.amp.GradScaler, optimizer: object) -> list[Tensor] | None:
    """What `unscale_` found for this optimizer, or None if its gradients are still scaled."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    if state is None or state["stage"].name == "READY":
        return None
    return list(state["found_inf_per_device"].values())


def overflow_flags_of_others(scaler: torch.amp.GradScaler, optimizer: object) -> list[Tensor]:
    states = (state for key, state in scaler._per_optimizer_states.items() if key != id(optimizer))
    waiting = (state for state in states if state["stage"].name == "UNSCALED")
    return [flag for state in waiting for flag in state["found_inf_per_device"].values()]


def set_overflow_flags(
    scaler: torch.amp.GradScaler, optimizer: object, flags: dict[torch.device, Tensor]
) -> None:
    scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = flags


def forget_unscaling(scaler: torch.amp.GradScaler, optimizer: object) -> None:
    """After an interrupted step, this allows `update` as well as the next `unscale_`."""
    states = scaler._per_optimizer_states
    for state in (states[id(optimizer)], *states.values()):
        _reset(scaler, state, "READY")


def skip_without_backoff(scaler: torch.amp.GradScaler, optimizer: object) -> None:
    """Leave the scaler as after a step, but so that `update` changes nothing."""
    states = scaler._per_optimizer_states
    if scaler._growth_tracker is not None and not any("dropped" in s for s in states.values()):
        scaler._growth_tracker.sub_(1)  # `update` adds it again
    _reset(scaler, states[id(optimizer)], "STEPPED")
    states[id(optimizer)]["dropped"] = True


def _reset(scaler: Any, state: dict[str, Any], stage: str) -> None:
    state["stage"] = type(state["stage"])[stage]
    state["found_inf_per_device"] = {scaler._scale.device: torch.zeros_like(scaler._scale)}
