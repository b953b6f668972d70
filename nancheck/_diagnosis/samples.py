"""Works out, during a replay, which samples of the batch an origin affects."""

from torch import Tensor, nn

from nancheck._diagnosis.origin import Origin
from nancheck._ops.pieces import is_plain


class Samples:
    def __init__(self) -> None:
        self._batch_size: int | None = None
        self._output_shapes: set[tuple[int, ...]] = set()

    def begin_call(self, module: nn.Module, inputs: list[Tensor]) -> None:
        """The batch size is known only if the inputs agree on it."""
        sizes = {len(tensor) for tensor in inputs if is_plain(tensor) and tensor.ndim}
        self._batch_size = sizes.pop() if len(sizes) == 1 else None
        self.enter_module(module)

    def enter_module(self, module: nn.Module) -> None:
        if getattr(module, "batch_first", True) is False:
            self._batch_size = None

    def end_call(self, outputs: list[Tensor]) -> None:
        self._output_shapes.update(tuple(tensor.shape) for tensor in outputs)

    def note_output(self, tensor: Tensor, origins: list[Origin]) -> None:
        """Modules hand on batch-first tensors, whatever shapes they use inside."""
        found = self._spoiled_in(tensor) if origins else None
        if len(origins) > 1 and len(found or ()) != 1:
            return  # which sample is whose is not known
        for origin in (o for o in origins if not (o.deliberate or o.given)):
            # The same number further out means that the model had only reordered its batch.
            known = origin.samples
            if known is None or (found is not None and len(found) == len(known)):
                origin.samples = found

    def note_birth(self, origin: Origin, tensor: Tensor) -> None:
        outside = origin.place.site.module is None and is_plain(tensor)
        if outside and (tuple(tensor.shape) in self._output_shapes or tensor.ndim == 1):
            origin.samples = self._spoiled_in(tensor)

    def note_input(self, origin: Origin, whole: Tensor | None) -> None:
        if whole is not None and is_plain(whole):
            origin.samples = self._spoiled_in(whole)

    def _spoiled_in(self, tensor: Tensor) -> list[int] | None:
        if tensor.ndim == 0 or len(tensor) != self._batch_size or tensor.element_size() == 1:
            return None
        bad = ~tensor.detach().isfinite()
        samples: list[int] = bad.reshape(len(tensor), -1).any(1).nonzero().flatten().tolist()
        return samples
