"""Which steps a run keeps. Nothing here has an effect."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from .steps import Step


class Policy(NamedTuple):
    keep: int | None
    keep_every: int | None
    metric: str | None
    sign: int  # 1 if the least is best, and -1 if the greatest is
    keep_best: int

    def ranked(self, steps: Sequence[Step]) -> list[Step]:
        """Those that have the metric, best first. Of two equal ones, the older is better."""
        values = [(step.metrics.get(self.metric or "", math.nan), step) for step in steps]
        known = [(self.sign * value, step) for value, step in values if value == value]
        return [step for _, step in sorted(known, key=lambda pair: pair[0])] if self.metric else []

    def doomed(self, steps: Sequence[Step]) -> list[Step]:
        """`steps` are in the order of their saves."""
        best = self.ranked(steps)[: self.keep_best]
        return [
            step
            for step in (steps[: -self.keep] if self.keep else ())
            if step not in best and not (self.keep_every and step.number % self.keep_every == 0)
        ]
