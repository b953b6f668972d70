"""Works out, during a replay, which samples of the batch an origin affects."""

from typing import Any

import torch
from torch import Tensor, nn

from nancheck._capture.tape import Call, Given
from nancheck._capture.trees import tensors_in
from nancheck._diagnosis.makers import follows_model, is_reordered
from nancheck._diagnosis.origin import Origin, Source
from nancheck._ops.pieces import is_plain


class Samples:
    def __init__(self) -> None:
        self.batch_size: int | None = None
        self._length: int | None = None  # of the sequences
        self._output_shapes: set[tuple[int, ...]] = set()
        self._widths: set[int] = set()  # the other dimensions of the inputs and outputs

    def begin_call(self, module: nn.Module, arguments: list[Any]) -> None:
        """The batch size is known only if the inputs agree on it."""
        lists = [value for value in arguments if _may_list_samples(value)]
        inputs = tensors_in([value for value in arguments if not _may_list_samples(value)])
        inputs = [tensor for tensor in inputs if is_plain(tensor) and tensor.ndim]
        self._widths.update(width for tensor in inputs for width in tensor.shape[1:])
        sizes = set(map(len, inputs))
        sizes = sizes - {1} or sizes  # as of positions, which all samples share
        is_clear = len(sizes) == 1 and sizes.isdisjoint(map(len, lists))
        self.batch_size = sizes.pop() if is_clear else None
        # Tokens, or a vector for each position.
        self._length = next(
            (t.shape[1] for t in inputs if t.ndim == 2 + t.is_floating_point()), None
        )
        self.enter_module(module)

    def enter_module(self, module: nn.Module) -> None:
        if getattr(module, "batch_first", True) is False:
            self.batch_size = None
        if isinstance(module, nn.Conv1d) and module.in_channels == self._length:
            self._length = None

    def end_call(self, outputs: list[Tensor]) -> None:
        self._output_shapes.update(tuple(tensor.shape) for tensor in outputs)
        self._widths.update(width for shape in self._output_shapes for width in shape[1:])

    def note_output(self, tensor: Tensor, origins: list[Origin]) -> None:
        """Modules hand on batch-first tensors, whatever shapes they use inside."""
        found = self._spoiled_in(tensor, origins) if origins else None
        if len(origins) > 1 and len(found or ()) != 1:
            return  # which sample is whose is not known
        for origin in (o for o in origins if not (o.deliberate or o.given)):
            # The same number further out means that the model had only reordered its batch.
            known = origin.samples
            if known is None and len(origins) == 1:
                self._note(origin, tensor)
            elif known is None or (found is not None and len(found) == len(known)):
                origin.samples = found

    def note_birth(self, origin: Origin, tensor: Tensor) -> None:
        if origin.place.site.module is not None or not is_plain(tensor):
            return
        if any(map(is_reordered, origin.makers)):
            return
        if self._may_be_a_table(tensor) and not any(map(follows_model, origin.makers)):
            return
        shape = tuple(tensor.shape)
        # An output's shape, or that with its last dimensions reduced.
        reduced = shape[:-1] if shape[-1:] == (1,) else shape
        if tensor.ndim == 1 or any(s[: len(reduced)] == reduced for s in self._output_shapes):
            self._note(origin, tensor)

    def note_input(self, origin: Origin, given: Given) -> None:
        whole, is_argument = given.tensor, isinstance(given.source, Call)
        if (
            whole is not None
            and is_plain(whole)
            and (is_argument or not self._may_be_a_table(whole))
        ):
            self._note(origin, whole)

    def _may_be_a_table(self, tensor: Tensor) -> bool:
        """Such as a weight for each class, where there are as many classes as samples."""
        return tensor.ndim == 1 and len(tensor) in self._widths

    def _note(self, origin: Origin, tensor: Tensor) -> None:
        origin.samples, origin.batch_size = self._spoiled_in(tensor, [origin]), self.batch_size
        is_sequence = tensor.ndim in (2, 3) and 1 < tensor.shape[1] == self._length
        if origin.samples and is_sequence:
            origin.positions = _spoiled_rows(tensor.transpose(0, 1), [origin])

    def _spoiled_in(self, tensor: Tensor, origins: list[Origin]) -> list[int] | None:
        if tensor.ndim == 0 or len(tensor) != self.batch_size or tensor.element_size() == 1:
            return None
        return _spoiled_rows(tensor, origins)


def _may_list_samples(value: Any) -> bool:
    """As a detector's list of images does, where dimension 0 counts channels."""
    if type(value) not in (list, tuple) or not value:
        return False
    if all(isinstance(item, dict) for item in value):
        return True
    if not all(isinstance(item, Tensor) and is_plain(item) for item in value):
        return False
    return len({(t.dtype, t.ndim, t.shape[1:] if t.ndim == 2 else ()) for t in value}) == 1


def _spoiled_rows(tensor: Tensor, origins: list[Origin]) -> list[int]:
    """A mask's -inf may lie in every row, so it counts only where there is nothing worse."""
    values = tensor.detach()[..., None]
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    # Extrema keep a NaN, and need no second tensor as large as this one.
    top, bottom = values.amax(dims := tuple(range(1, values.ndim))), values.amin(dims)
    bad = top.isnan() | top.isposinf()
    is_no_mask = all(o.source is Source.BORN and not o.from_mask for o in origins)
    is_no_mask &= not any(operand.stats.neginf for o in origins for operand in o.place.inputs)
    bad = bad if bad.any() and not is_no_mask else bad | bottom.isneginf()
    rows: list[int] = bad.nonzero().flatten().tolist()
    return rows
