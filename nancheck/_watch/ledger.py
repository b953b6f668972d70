"""What is known to be non-finite in a model's state. Only a change for the worse is news."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from nancheck._inventory import names_by_id
from nancheck._step.damage import Damage, Scan, find_damage

if TYPE_CHECKING:
    from nancheck._step.watch import Watch

_Counts = dict[tuple[int, str | None], tuple[int, int]]  # non-finite and NaN, by tensor and state


class Ledger:
    def __init__(self) -> None:
        self._counts: _Counts | None = None  # at the last look
        self.harmed = False  # since the last step began, by an incident whose damage stays
        self.explained: set[str | None] = set()  # whose damage follows from a known incident
        self.at_start: set[str | None] = set()
        self.last_clean_sweep: int | None = None

    @property
    def has_looked(self) -> bool:
        return self._counts is not None

    def begin_step(self, watch: "Watch") -> None:
        if self._counts is None:
            # A checkpoint may be loaded after `install`, so this is the first look that counts.
            found = find_damage(watch.state(), ())
            self._counts, self.at_start = _counts_of(found), _names_of(watch, found)
        self.settle(watch)

    def settle(self, watch: "Watch") -> None:
        """Whatever is damaged after an incident is its consequence, not a new cause."""
        if self.harmed:
            self.harmed = False
            found = watch.scan(buffers=True).damage()
            self._counts, self.explained = _counts_of(found), _names_of(watch, found)

    def news(self, watch: "Watch", scan: Scan) -> list[Damage]:
        """What has become worse since the last scan."""
        found, known = scan.damage(), self._counts
        if known is None:
            known = _counts_of(damage for damage in found if damage.state is None)
        if self.explained:
            buffers = [buffer.tensor for buffer in watch.buffers.all()]
            self.explained &= _names_of(watch, found + find_damage(buffers, ()))
            self.explained -= self.at_start
        self._counts = _counts_of(found)
        earlier = (known.get((id(damage.tensor), damage.state), (0, 0)) for damage in found)
        return [
            damage
            for damage, (nonfinite, nan) in zip(found, earlier, strict=True)
            if damage.stats.nonfinite > nonfinite or damage.stats.nan > nan
        ]

    def forget(self, found: Iterable[Damage]) -> None:
        """If it is still there at the next look, it is news again."""
        if self._counts is not None:
            for damage in found:
                self._counts.pop((id(damage.tensor), damage.state), None)

    def note_clean_sweep(self, step: int) -> None:
        if not self.explained:
            self.last_clean_sweep = step


def _counts_of(found: Iterable[Damage]) -> _Counts:
    return {(id(d.tensor), d.state): (d.stats.nonfinite, d.stats.nan) for d in found}


def _names_of(watch: "Watch", found: list[Damage]) -> set[str | None]:
    if not found or watch.model is None:
        return set()
    names = names_by_id(watch.model)
    return {names.get(id(damage.tensor)) for damage in found}
