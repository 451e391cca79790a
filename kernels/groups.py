"""Helpers that fuse the quantizer of `quantize_rows` onto the end of any kernel."""

from dataclasses import dataclass
from typing import Any

import triplane as tp
from triplane.kernels.blocks import dispatch_teams, next_power_of_two, team_max
from triplane.kernels.quantize import require_row_groups
from triplane.kernels.scaling import DEFAULT_EPS, F32, encode, group_scale, magnitude_bits

GROUP_THREADS = 128
GROUP_RUN = 8  # Neighbouring elements that a thread holds, where the length of a group allows.
CPU_RUN = 4  # A CPU's compiler widens each thread's code by the plane, and takes seconds over long runs.
MAX_RUN = 256  # The longest vector.
MAX_GROUP = 256 * MAX_RUN


@dataclass(frozen=True)
class GroupLayout:
    """`team` neighbouring threads hold one group of `length` elements, `count` each."""

    length: int
    team: int
    count: int


def group_layout(length: int, target: tp.Target, gpu_run: int = GROUP_RUN) -> GroupLayout:
    run = CPU_RUN if target.cpu else gpu_run
    team = min(next_power_of_two(tp.cdiv(length, run)), 1 << target.max_threads.bit_length() - 1)
    if tp.PLANE < team < GROUP_THREADS:
        team = tp.PLANE
    count = tp.cdiv(length, team)
    return GroupLayout(length, team, min(next_power_of_two(count), run * tp.cdiv(count, run)))


@dataclass(frozen=True)
class GroupShare:
    """This thread's share of group number `index` of a row. Its methods take views of that row."""

    index: int
    layout: tp.Comptime[GroupLayout]

    @tp.func
    def _group_of(self, row: Any) -> Any:
        return row.tile((self.index * self.layout.length,), (self.layout.length,))

    @tp.func
    def _first(self) -> int:
        return tp.local_id.x % self.layout.team * self.layout.count

    @tp.func
    def load(self, row: Any) -> Any:
        """This thread's elements, as a vector. Those past the end of the group or the row are 0."""
        return self._group_of(row).load(self._first(), count=self.layout.count, fill=0)

    @tp.func
    def store(self, row: Any, values: Any) -> None:
        self._group_of(row).store(self._first(), value=values, clip=True)

    @tp.func
    def mask(self, row: Any, values: Any) -> Any:
        """`values`, with 0 past the end of the group or the row: for a function that does not take 0 to 0."""
        inside = min(self.layout.length, row.shape[0] - self.index * self.layout.length)
        return tp.where(self._first() + tp.arange(self.layout.count) < inside, values, 0)

    @tp.func
    def peak(self, values: Any) -> Any:
        """The largest magnitude in the group, or NaN if it holds one. Every thread must call it."""
        return tp.bitcast(team_max(magnitude_bits(values), self.layout.team), tp.f32)

    @tp.func
    def _store_scale(self, scales: Any, scale: tp.f32) -> None:
        if self._first() == 0:
            scales.store(self.index, value=scale, clip=True)

    @tp.func
    def quantize(
        self, values: Any, codes: Any, scales: Any, eps: tp.f32 = DEFAULT_EPS, power_of_two: bool = False
    ) -> None:
        """Writes the group's codes and scale, with the bytes of `quantize_rows`. Every thread must call it."""
        scale = group_scale(self.peak(values), codes.dtype, eps, power_of_two)
        self.store(codes, encode(values, scale, codes.dtype))
        self._store_scale(scales, scale)

    @tp.func
    def quantize_times(
        self,
        values: Any,
        factor: tp.f32,
        codes: Any,
        scales: Any,
        eps: tp.f32 = DEFAULT_EPS,
        power_of_two: bool = False,
    ) -> None:
        """`quantize` of `values * factor` to within f32 rounding, by one product an element. `factor` is positive."""
        scale = group_scale(self.peak(values) * factor, codes.dtype, eps, power_of_two)
        scaled = values * min(factor / scale, F32.max)
        self.store(codes, (tp.rint(scaled) if codes.dtype is tp.i8 else scaled).astype(codes.dtype))
        self._store_scale(scales, scale)


@tp.func
def dispatch_row_groups(codes: Any, scales: Any, group: int = 128) -> tuple[tuple[int, ...], GroupShare]:
    """Declares a grid that covers `codes`. Gives the subscripts of this thread's row, and its share of one group."""
    require_row_groups(codes, scales, group)
    layout = group_layout(group, tp.target)
    place = dispatch_teams(scales.shape, layout.team, max(GROUP_THREADS, layout.team))
    return place[:-1], GroupShare(place[-1], layout)
