"""Charts, as the coordinates that the page's SVG needs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Series:
    name: str
    colour: int
    x: np.ndarray
    y: np.ndarray
    style: Literal["line", "marked", "dots", "guide"] = "line"
    band: tuple[np.ndarray, np.ndarray] | None = None
    """The lowest and the highest value at each x. Marked points have it as error bars."""


@dataclass(frozen=True)
class Axis:
    """Maps values onto the stretch of the picture from `start` to `end`."""

    low: float
    high: float
    start: int
    end: int

    @classmethod
    def around(cls, values: Sequence[np.ndarray], start: int, end: int) -> "Axis":
        low, high = min(map(np.min, values)), max(map(np.max, values))
        margin = 0.04 * (high - low) if high - low > 1e-6 * abs(high) else 0.1 * abs(high) or 1.0
        return cls(float(low - margin), float(high + margin), start, end)

    def place(self, values: np.ndarray) -> list[float]:
        return (self.start + (values - self.low) / (self.high - self.low) * (self.end - self.start)).round(1).tolist()

    def ticks(self) -> Iterator[tuple[float, str]]:
        """The places and labels of a few round values."""
        rough = (self.high - self.low) / 5
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        values = gap * np.arange(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)
        unit, suffix = (1e6, "M") if gap >= 1e5 else (1e3, "k") if gap >= 1e3 else (1, "")
        return zip(self.place(values), (f"{each / unit:g}{suffix}" if each else "0" for each in values), strict=True)


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    series: list[Series]
    note: str = ""
    is_main: bool = False

    @cached_property
    def x(self) -> Axis:
        return Axis.around([each.x for each in self.series], 48, 352)

    @cached_property
    def y(self) -> Axis:
        return Axis.around([values for each in self.series for values in (*(each.band or ()), each.y)], 172, 6)

    def points(self, series: Series) -> list[tuple[float, float]]:
        return list(zip(self.x.place(series.x), self.y.place(series.y), strict=True))

    def bars(self, series: Series) -> list[tuple[float, float, float]]:
        assert series.band
        return list(zip(self.x.place(series.x), *map(self.y.place, series.band), strict=True))

    def outline(self, series: Series) -> list[tuple[float, float]]:
        """Along the band's lower edge, and back along its upper one."""
        assert series.band
        x, y = np.concatenate([series.x, series.x[::-1]]), np.concatenate([series.band[0], series.band[1][::-1]])
        return list(zip(self.x.place(x), self.y.place(y), strict=True))
