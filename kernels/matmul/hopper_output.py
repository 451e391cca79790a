"""How the sums of the Hopper schedule leave the registers. Each plane looks after its own strip of 16 rows."""

from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple

import triplane as tp
from triplane.kernels.matmul.product import Product

STRIP_ROWS = 16


def output_bytes(planes: int, cols: int, staged: bool, splits: int) -> int:
    """The shared memory that `open_output` takes."""
    owned: int = tp.cdiv(planes, splits)
    return (planes * staged * 2 + owned * (splits - 1) * 4) * STRIP_ROWS * cols


class Parked(NamedTuple):
    """The strip in a plane's room, of which the last `unsent` slabs have yet to leave."""

    top: int = 0
    left: int = 0
    unsent: int = 0


@dataclass(frozen=True)
class Output:
    product: Product
    plane: int
    rooms: Any  # For each plane, slabs as wide as a swizzle.
    inbox: Any  # Where the groups of a cluster share out k, each owns some strips and receives the others' sums.
    arrived: Any

    @tp.func
    def store(self, sums: Any, top: int, left: int, first_row: int, earlier: Parked) -> Parked:
        """Stores or parks the strip at `top` and `left`, but no row before `first_row`."""
        self.flush(earlier)
        repeated_rows = first_row - top
        if self.inbox is not None:
            splits, rank = self.inbox.shape[1] + 1, tp.hopper.cluster_rank()
            slot, owner = divmod(self.plane, splits)
            if owner != rank:
                self._send(sums, slot, (rank + splits - 1 - owner) % splits % (splits - 1), owner)
                return Parked()
            sums = self._received(sums, slot)
        if self.rooms is not None and repeated_rows <= 0:
            return self._park(sums, top, left)
        if repeated_rows < STRIP_ROWS:
            finished = self.product.finished_fragment(self._fragment(sums), top, left)
            finished.store(
                self.product.out[max(first_row, 0) :].tile((top - first_row, left), finished.shape), clip=True
            )
            if self.rooms is not None:
                tp.plane.sync()  # Takes the slow fence that these stores need, which would else land in the main loop.
        return Parked()

    @tp.func
    def trickle(self, parked: Parked) -> Parked:
        """Sends one slab. All groups end a tile together, and to send it all at once would hold up their loads."""
        if self.rooms is None or parked.unsent == 0:
            return parked
        room = self.rooms[self.plane]
        slab = max(room.shape[0] - parked.unsent, 0)
        if tp.plane.elect():
            tp.hopper.store(self.product.out, (parked.top, parked.left + slab * room.shape[2]), room[slab])
        return Parked(parked.top, parked.left, parked.unsent - 1)

    @tp.func
    def flush(self, parked: Parked) -> None:
        while self.rooms is not None and parked.unsent > 0:
            parked = self.trickle(parked)

    @tp.func
    def _fragment(self, sums: Any) -> tp.Fragment:
        a, w = self.product.a.codes, self.product.w.codes
        return tp.Mma(STRIP_ROWS, 2 * len(sums), 32, a.dtype, w.dtype).zeros().with_values(sums)

    @tp.func
    def _park(self, sums: Any, top: int, left: int) -> Parked:
        """The copy engine will write whole lines while the next tile is already under way."""
        room = self.rooms[self.plane]
        slabs, _, width = room.shape
        tp.hopper.wait_stores()
        tp.plane.sync()
        for slab in tp.unroll(slabs):
            part = self._fragment(sums[slab * width // 2 : (slab + 1) * width // 2])
            self.product.finished_fragment(part, top, left + slab * width).store(room[slab])
        tp.plane.sync()
        return Parked(top, left, slabs)

    @tp.func
    def _send(self, sums: Any, slot: int, sender: int, owner: int) -> None:
        """Neighbours go swapped. That keeps each sum in the other register bank from the product that it takes."""
        for piece in tp.unroll(len(sums) // 4):
            place = self.inbox[slot, sender, piece, tp.lane]
            tp.hopper.send(place, sums[4 * piece + (tp.arange(4) ^ 1)], self.arrived[slot], rank=owner)

    @tp.func
    def _received(self, sums: Any, slot: int) -> Any:
        if tp.plane.elect():
            self.arrived[slot].arrive(expect=self.inbox[slot])
        self.arrived[slot].wait(0)
        for sender in tp.unroll(self.inbox.shape[1]):
            pieces = (self.inbox.load(slot, sender, piece, tp.lane, 0, count=4) for piece in range(len(sums) // 4))
            sums += tp.vector(pieces)[tp.arange(len(sums)) ^ 1]
        return sums


@tp.func
def open_output(product: Product, planes: int, cols: int, staged: bool, splits: int, arrived: Any = None) -> Output:
    """With `splits`, `arrived` has an mbarrier for each strip that this group owns."""
    width, slots = gcd(cols, 64), tp.cdiv(planes, splits)
    rooms = (
        tp.shared(product.out.dtype, (planes, cols // width, STRIP_ROWS, width), swizzle=2 * width) if staged else None
    )
    inbox = tp.shared(product.sum_type, (slots, splits - 1, cols // 8, tp.PLANE, 4)) if splits > 1 else None
    # The broadcast shows NVIDIA's assembler that no branch or wait splits a plane. Else the main loop suffers for it.
    return Output(product, tp.plane.broadcast(tp.plane_id), rooms, inbox, arrived)
