"""What a torch function does to its arguments, as far as the tape cares."""

import enum
from functools import lru_cache
from typing import Any

from nancheck import _torch


class Use(enum.Enum):
    COMPUTES = enum.auto()
    IGNORED = enum.auto()  # returns no tensor and changes none
    EXPOSES = enum.auto()  # hands the memory to code that may write to it unseen
    LOOKS = enum.auto()  # turns a value into Python's terms
    BRANCHES = enum.auto()  # tells Python the outcome of a test
    TESTS = enum.auto()  # computes, and is how loops check a loss before they give up a step
    LOADS = enum.auto()  # picks or converts data, which counts as input unless it is on the tape
    WRITES = enum.auto()  # changes its first argument
    MARKS = enum.auto()  # changes a tensor's attributes or hooks
    GETS_GRADIENT = enum.auto()
    SETS_GRADIENT = enum.auto()


_TENSOR_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag"}
_USES = {
    Use.IGNORED: "size dim ndimension numel nelement stride storage_offset element_size "
    "is_floating_point is_complex is_contiguous is_inference is_neg is_conj "
    "get_device __len__ __hash__ __index__ __deepcopy__ __reduce_ex__ "
    "backward _set_grad_enabled pin_memory share_memory_ record_stream",
    Use.EXPOSES: "data_ptr untyped_storage numpy __array__ __dlpack__",
    Use.LOOKS: "item tolist __float__ __int__ __format__ __repr__",
    Use.BRANCHES: "__bool__ is_nonzero equal allclose",
    Use.TESTS: "isnan isinf isfinite detach eq ne lt le gt ge __eq__ __ne__ __lt__ __le__ __gt__ "
    "__ge__ isclose nan_to_num",
    Use.LOADS: "__getitem__ index_select narrow select split chunk unbind empty tensor as_tensor "
    "asarray from_numpy frombuffer new",
    Use.WRITES: "__setitem__ __iadd__ __isub__ __imul__ __itruediv__",
    Use.MARKS: "requires_grad_ retain_grad register_hook register_post_accumulate_grad_hook",
}
_DRAWS = (
    *("rand", "normal", "uniform", "bernoulli", "multinomial", "poisson", "dropout", "gumbel"),
    *("exponential", "cauchy", "geometric", "gamma", "dirichlet", "binomial", "OtherModule"),
)
_USE_BY_NAME = {name: use for use, names in _USES.items() for name in names.split()}


@lru_cache(maxsize=4096)
@_torch.never_compiled
def use_of(function: Any) -> Use:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(function.__self__, "__name__", "")
        if attribute in ("grad", "_grad") and name != "__delete__":
            return Use.GETS_GRADIENT if name == "__get__" else Use.SETS_GRADIENT
        if name == "__get__" and attribute == "data":
            return Use.TESTS
        if name == "__get__":
            return Use.COMPUTES if attribute in _TENSOR_PROPERTIES else Use.IGNORED
        return Use.WRITES if attribute == "data" else Use.MARKS
    if str(getattr(function, "__module__", "")).startswith("torch.distributed"):
        return Use.EXPOSES
    if name.startswith("_record_function_"):
        return Use.IGNORED
    in_place = name.endswith("_") and not name.endswith("__")
    return _USE_BY_NAME.get(name, Use.WRITES if in_place else Use.COMPUTES)


def draws(function: Any) -> bool:
    """Whether it may use random numbers."""
    return _name_draws(getattr(function, "__name__", type(function).__name__))


@lru_cache(maxsize=4096)
def _name_draws(name: str) -> bool:
    return any(word in name for word in _DRAWS)
