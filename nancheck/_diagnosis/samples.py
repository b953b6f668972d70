"""Works out, during a replay, which samples of the batch an origin affects."""

import torch
from torch import Tensor, nn

from nancheck._diagnosis.makers import is_reordered
from nancheck._diagnosis.origin import Origin, Source
from nancheck._ops.pieces import is_plain


class Samples:
    def __init__(self) -> None:
        self.batch_size: int | None = None
        self._length: int | None = None  # of the sequences
        self._output_shapes: set[tuple[int, ...]] = set()

    def begin_call(self, module: nn.Module, inputs: list[Tensor]) -> None:
        """The batch size is known only if the inputs agree on it."""
        inputs = [tensor for tensor in inputs if is_plain(tensor) and tensor.ndim]
        sizes = set(map(len, inputs))
        sizes = sizes - {1} or sizes  # as of positions, which all samples share
        self.batch_size = sizes.pop() if len(sizes) == 1 else None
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
        shape = tuple(tensor.shape)
        # An output's shape, or that with its last dimensions reduced.
        reduced = shape[:-1] if shape[-1:] == (1,) else shape
        if tensor.ndim == 1 or any(s[: len(reduced)] == reduced for s in self._output_shapes):
            self._note(origin, tensor)

    def note_input(self, origin: Origin, whole: Tensor | None) -> None:
        if whole is not None and is_plain(whole):
            self._note(origin, whole)

    def _note(self, origin: Origin, tensor: Tensor) -> None:
        origin.samples, origin.batch_size = self._spoiled_in(tensor, [origin]), self.batch_size
        is_sequence = tensor.ndim in (2, 3) and 1 < tensor.shape[1] == self._length
        if origin.samples and is_sequence:
            origin.positions = _spoiled_rows(tensor.transpose(0, 1), [origin])

    def _spoiled_in(self, tensor: Tensor, origins: list[Origin]) -> list[int] | None:
        if tensor.ndim == 0 or len(tensor) != self.batch_size or tensor.element_size() == 1:
            return None
        return _spoiled_rows(tensor, origins)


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
