"""What the schedules for a few rows of input share: a group takes a small tile, and its planes share out k."""

from typing import Any

import triplane as tp
from triplane.kernels.blocks import unravel
from triplane.kernels.matmul.product import Product, Tiles

RUN = 16  # Neighbouring elements of k that a lane loads.


@tp.func
def begin(product: Product, shape: tuple[int, int], threads: int) -> tuple[int, int]:
    """Declares the grid, and gives this group's first token and first row of weights."""
    tiles = Tiles(product.out, shape)
    tp.dispatch(tiles.count(), threads)
    # Only tall tiles are chosen for more input than the L2 cache holds.
    row, col = tiles.place(tp.group_id.x) if shape[0] > 32 else unravel(tp.group_id.x, tiles.extents()[::-1])[::-1]
    return row * shape[0], col * shape[1]


@tp.func
def add_planes(product: Product, partials: Any, top: int, left: int) -> None:
    """Adds up what each plane left in shared memory, always in the same order, and stores it."""
    planes, tokens, rows = partials.shape
    tp.barrier()
    for element in range(tp.local_id.x, tokens * rows, tp.group_size.x):
        token, row = divmod(element, rows)
        total = partials[0, token, row]
        for plane in range(1, planes):
            total += partials[plane, token, row]
        product.out.store(top + token, left + row, value=product.finished(total, top + token, left + row), clip=True)


@tp.func
def lane_share(matrix: Any, row: int, k: int, step: int) -> Any:
    """This lane's quarter of `step` elements of one of eight rows. Any order of k will do, as both operands take it."""
    firsts = (k + first + tp.lane % 4 * RUN for first in range(0, step, 4 * RUN))
    return tp.vector(matrix.load(row + tp.lane // 4, at, count=RUN, fill=0) for at in firsts)
