"""Catches NaN and inf in PyTorch training, and says where they were born."""

from nancheck._ops import library as _library  # noqa: F401  (registers torch.ops.nancheck)
from nancheck._ops.record import Stats
from nancheck._stats import stats
from nancheck._version import __version__

__all__ = ["Stats", "__version__", "stats"]
