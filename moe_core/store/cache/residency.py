"""Which expert is in which slot, and which to evict. Experts are numbered within their rank."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

Slots = dict[int, int]  # from expert to slot

HALF_LIFE = 32  # tokens, after which a use counts half
_MOST_TOKENS = 8  # a longer batch counts as this many, so that a prompt does not erase the past
_MOST_STREAMING = 8


class Residency:
    """`slots` is all the state that results depend on.

    An expert leaves it before its slot is written, and enters it afterwards. So it is right at
    whatever point a call is interrupted.
    """

    def __init__(self, num_experts: int, num_slots: int) -> None:
        self.num_slots = num_slots
        self.slots: Slots = {}
        self.uses: NDArray[np.float64] = np.zeros(num_experts)

    def count(self, rows: Mapping[int, int], tokens: int) -> None:
        """`rows` is each expert's number of rows in a batch."""
        weight = min(tokens, _MOST_TOKENS)
        self.uses *= 0.5 ** (weight / HALF_LIFE)
        self.uses[[*rows]] += np.fromiter(rows.values(), float) * (weight / tokens)

    def split(self, experts: Sequence[int]) -> tuple[Slots, list[int]]:
        """The hits, and the misses."""
        hits = {expert: self.slots[expert] for expert in experts if expert in self.slots}
        return hits, [expert for expert in experts if expert not in hits]

    def coldest_first(self, experts: Collection[int]) -> list[int]:
        return sorted(experts, key=self.uses.__getitem__)

    def spare_slots(self, keep: Collection[int] = ()) -> list[int]:
        """The empty slots, and then those of all but `keep`, least used first."""
        empty = sorted({*range(self.num_slots)}.difference(self.slots.values()))
        return empty + [self.slots[e] for e in self.coldest_first(self.slots) if e not in keep]

    def vacate(self, slots: Collection[int]) -> None:
        self.slots = {expert: slot for expert, slot in self.slots.items() if slot not in slots}

    def waves(self, hits: Slots, misses: Sequence[int]) -> list[Slots]:
        """For a batch that needs more experts than there are slots. Each is in one wave.

        The misses stream through a few slots of little use, in two halves, so that one can be
        filled while the other is computed. The most used come last, and stay.
        """
        empty = self.num_slots - len(self.slots)
        width = max(min(self.num_slots // 4, _MOST_STREAMING), empty, 2)
        streaming = self.spare_slots()[: min(width, len(misses))]
        halves = [half for half in (streaming[::2], streaming[1::2]) if half]
        waves: list[Slots] = []
        waiting = self.coldest_first(misses)
        while waiting:  # from the last wave to the first
            slots = halves[len(waves) % len(halves)][: len(waiting)]
            waves.append({waiting.pop(): slot for slot in slots})
        waves.append({expert: slot for expert, slot in hits.items() if slot not in streaming})
        waves.append({expert: slot for expert, slot in hits.items() if slot in streaming})
        return [wave for wave in reversed(waves) if wave]
