"""`tp.layout_of`: what a host function needs to know of an array, in order to choose a kernel for it."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from triplane.dsl.types import DType
from triplane.runtime.arrays import READERS, Kept, describe, is_read_directly
from triplane.runtime.device import Device
from triplane.runtime.devices import common_device

_kept = Kept()


class Layout(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements; 0 along an axis of one element.
    alignment: int  # Bytes, up to 16, on which every row starts; the element's size unless rows are dense.
    device: Device  # Where a kernel that is given the array runs.
    on_host: bool  # Whether each launch must bring it there.

    @property
    def has_flat_rows(self) -> bool:
        """Whether one stride leads from each row to the next, over all the leading axes."""
        axes = [(size, stride) for size, stride in zip(self.shape[:-1], self.strides, strict=False) if size != 1]
        return 0 in self.shape or all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes))


def layout_of(array: Any) -> Layout:
    key, _ = READERS[type(array)](array)
    known: Layout | None = _kept.get(key)
    if known is not None:
        return known
    described = describe(array)
    spec = described.spec()
    alignment = spec.alignment if spec.unit_axis == spec.rank - 1 else spec.dtype.itemsize
    device, on_host = common_device([("", described)]), described.family == "host"
    layout = Layout(spec.dtype, described.shape, described.strides, alignment, device, on_host)
    if not on_host and is_read_directly(array):
        _kept.keep(key, layout)
    return layout
