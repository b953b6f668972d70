"""What a gradient norm or a loss has lately been, and so what it must pass to be a spike."""

import copy
import math
from collections import deque

WINDOW = 128  # steps that say what is usual
REFRESH = 16  # steps between looks at the window
WARM_UP = 5
EARLY = 32  # steps that say what the run began with


class Usual:
    """An ordinary step costs one comparison with `threshold`."""

    def __init__(self) -> None:
        self.median, self.threshold = math.nan, math.inf
        self.top = math.nan  # the 97th percentile
        self.count = 0
        self.early = self.early_top = 0.0
        self._recent: deque[float] = deque(maxlen=WINDOW)

    def add(self, value: float) -> bool:
        """Return whether the threshold was renewed."""
        self._recent.append(min(value, self.threshold))  # or one spike would hide the next
        self.count += 1
        size = len(self._recent)
        if self.count % REFRESH and size > REFRESH:
            return False
        ordered = sorted(self._recent)
        self.median, self.top = ordered[size // 2], ordered[-1 - size // 32]
        if self.count <= EARLY:
            self.early, self.early_top = self.median, self.top
        if size >= WARM_UP:
            self.threshold = self._sudden(1 + WARM_UP / size)
        return True

    @property
    def size(self) -> int:
        return len(self._recent)

    def anew(self) -> "Usual":
        """One that knows only what the run began with."""
        fresh = copy.copy(self)
        fresh._recent, fresh.threshold = deque(maxlen=WINDOW), math.inf
        return fresh

    def _sudden(self, caution: float) -> float:
        raise NotImplementedError

    def slow_threshold(self) -> float:
        """For growth that no single step shows."""
        raise NotImplementedError


class UsualNorm(Usual):
    def _sudden(self, caution: float) -> float:
        # Near a minimum the norm is tiny, and its ups and downs are no news.
        return max(caution * max(8 * self.median, 3 * self.top), self.early / 2) or math.inf

    def slow_threshold(self) -> float:
        return 100 * self.early_top or math.inf


class UsualLoss(Usual):
    def _sudden(self, caution: float) -> float:
        rise = max(abs(self.median), 5 * (self.top - self.median), abs(self.early) / 2)
        return self.median + caution * rise if rise else math.inf

    def slow_threshold(self) -> float:
        rise = 10 * max(abs(self.early), self.early_top - self.early)
        return self.early_top + rise if rise else math.inf
