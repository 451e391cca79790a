"""Attention inputs, rearranged into 3-D images of four f16 a texel for a prefill kernel that reads textures."""

import math
from typing import Any

import triplane as tp
from triplane.kernels import checks
from triplane.kernels.blocks import dispatch_teams, unravel
from triplane.kernels.checks import WideFloat
from triplane.kernels.chunks import elementwise_chunks
from triplane.kernels.dense import untransposed

TILE = 64  # Rows and columns that a launch group moves: 16 lines of 64 texels.
RUN = 8
LOADS = 4  # For each thread.
REPACK_THREADS = TILE * TILE // (RUN * LOADS)
LINE = (1, TILE)
PATCH = (2, 16)  # What a plane writes at once to a real image, whose memory interleaves pairs of lines.


def _patch(target: tp.Target) -> tuple[int, int]:
    return PATCH if target.max_image else LINE


@tp.func
def _dispatch_tiles(x: Any, heads: int) -> tuple[Any, int, int, int, int]:
    """Declares the grid, for tiles whose rows come from so many heads.

    Gives this group's tile, the first slice of its batch, and its first head, top and left.
    """
    shape = (heads, TILE // heads, TILE)
    tiles = (x.shape[0], *(tp.cdiv(extent, side) for extent, side in zip(x.shape[1:], shape, strict=True)))
    batch, *place = dispatch_teams(tiles, REPACK_THREADS, REPACK_THREADS)
    head, top, left = (at * side for at, side in zip(place, shape, strict=True))
    return x[batch].tile((head, top, left), shape), batch * x.shape[1], head, top, left


@tp.func
def _in_patches(number: int, width: int, patch: tuple[int, int]) -> tuple[int, int]:
    """The y and x of a texel of an area of that width, counting patch by patch."""
    down, across, y, x = unravel(number, (0, width // patch[1], *patch))
    return down * patch[0] + y, across * patch[1] + x


@tp.func
def _shared_texels() -> Any:
    return tp.shared(tp.f16, (TILE // 4, 4 * (TILE + 1)))  # One texel of padding spreads lines over the banks.


@tp.func
def _own_texels(texels: Any, patch: tuple[int, int]) -> tuple[tuple[int, int, Any], ...]:
    """The line, place in it and value of each texel that this thread writes. Neighbouring threads take neighbours."""
    tp.barrier()
    numbers = (first + tp.local_id.x for first in range(0, TILE * TILE // 4, REPACK_THREADS))
    places = (_in_patches(number, TILE, patch) for number in numbers)
    return tuple((line, x, texels.load(line, 4 * x, count=4)) for line, x in places)


@tp.kernel(checked=False, aliasing=False)
def repack_columns_kernel(x: tp.Tensor[WideFloat], image: tp.Image, slices_deep: tp.Comptime[bool]) -> None:
    """Four columns a texel, and rows along the width. Slices go along the depth for V, and the height for Q."""
    tp.require(x.shape[3] % 4 == 0, "the last axis must be a multiple of 4")
    slices, quads = x.shape[0] * x.shape[1], x.shape[3] // 4
    extent = (x.shape[2], quads, slices) if slices_deep else (x.shape[2], slices, quads)
    tp.require((image.width, image.height, image.depth) == extent, "the image must have one texel for four columns")
    # Where slices go along the height, a patch needs several heads. They take turns along a line.
    of_lines, of_heads = (_patch(tp.target), LINE) if slices_deep else (LINE, _patch(tp.target))
    tile, first_slice, first_head, top, left = _dispatch_tiles(x, of_heads[0])
    first, run = divmod(tp.local_id.x, TILE // RUN)
    rows = tuple(first + step * TILE // LOADS for step in range(LOADS))
    loaded = tuple(
        tile.load(*_in_patches(row, TILE // of_heads[0], of_heads), run * RUN, count=RUN, fill=0) for row in rows
    )
    texels = _shared_texels()
    for row, values in zip(rows, loaded, strict=True):
        halves = values.astype(tp.f16)
        for part in tp.unroll(RUN // 4):
            texels.store(run * RUN // 4 + part, 4 * row, value=halves[4 * part : 4 * part + 4])
    for line, along, texel in _own_texels(texels, of_lines):
        head, row = _in_patches(along, TILE // of_heads[0], of_heads)
        quad, number = left // 4 + line, first_slice + first_head + head
        if first_head + head < x.shape[1]:
            image.write(top + row, quad if slices_deep else number, number if slices_deep else quad, texel, clip=True)


@tp.kernel(checked=False, aliasing=False)
def repack_rows_kernel(x: tp.Tensor[WideFloat], image: tp.Image) -> None:
    """Four rows a texel, columns along the width and slices along the depth, for K."""
    extent = (x.shape[3], tp.cdiv(x.shape[2], 4), x.shape[0] * x.shape[1])
    tp.require((image.width, image.height, image.depth) == extent, "the image must have one texel for four rows")
    tile, first_slice, head, top, left = _dispatch_tiles(x, 1)
    quad, run = divmod(tp.local_id.x, TILE // RUN)
    loaded = tuple(tile.load(0, 4 * quad + row, run * RUN, count=RUN, fill=0) for row in range(4))
    halves = tp.vector(loaded).astype(tp.f16)
    texels = _shared_texels()
    for col in tp.unroll(RUN):
        texels.store(quad, 4 * (run * RUN + col), value=halves[col::RUN])
    for line, along, texel in _own_texels(texels, _patch(tp.target)):
        image.write(left + along, top // 4 + line, first_slice + head, texel, clip=True)


@tp.kernel(checked=False, aliasing=False)
def repack_mask_kernel(mask: tp.Tensor[WideFloat], out: tp.Tensor[tp.f16]) -> None:
    padded = (*mask.shape[:-1], 4 * tp.cdiv(mask.shape[-1], 4))
    tp.require(out.shape == padded, "out must be the mask with rows padded to a multiple of 4")
    chunks = elementwise_chunks(mask, out)
    chunks.map(chunks.dispatch(), lambda values: values.astype(tp.f16), mask, out, fill=-math.inf)


def _repack_columns(name: str, x: Any, out: Any, slices_deep: bool) -> Any:
    batch, heads, rows, cols = checks.shape_of(name, x, 4)
    if cols % 4:
        raise ValueError(f"the last axis of {name} must be a multiple of 4, not {cols}")
    if out is None:
        extent = (rows, cols // 4, batch * heads) if slices_deep else (rows, batch * heads, cols // 4)
        out = tp.empty_image(extent, like=x)
    repack_columns_kernel(untransposed(x), out, slices_deep)
    return out


@tp.host_function
def repack_q(q: Any, *, out: Any = None) -> Any:
    """[B, H, N, D] as the image N × B·H × D/4, whose texel (x, y, z) is columns 4z to 4z + 3 of row x of slice y."""
    return _repack_columns("q", q, out, slices_deep=False)


@tp.host_function
def repack_v(v: Any, *, out: Any = None) -> Any:
    """[B, H, N, D] as the image N × D/4 × B·H, whose texel (x, y, z) is columns 4y to 4y + 3 of row x of slice z."""
    return _repack_columns("v", v, out, slices_deep=True)


@tp.host_function
def repack_k(k: Any, *, out: Any = None) -> Any:
    """[B, H, N, D] as the image D × ⌈N/4⌉ × B·H, whose texel (x, y, z) is rows 4y to 4y + 3 of column x of slice z."""
    batch, heads, rows, cols = checks.shape_of("k", k, 4)
    if out is None:
        out = tp.empty_image((cols, tp.cdiv(rows, 4), batch * heads), like=k)
    repack_rows_kernel(untransposed(k), out)
    return out


@tp.host_function
def repack_mask(mask: Any, *, out: Any = None) -> Any:
    """The mask as dense f16, with -inf padding its rows to a multiple of 4."""
    shape = checks.shape_of("mask", mask)
    out = checks.result(out, (*shape[:-1], 4 * tp.cdiv(shape[-1], 4)), tp.f16, mask)
    repack_mask_kernel(untransposed(mask), out)
    return out
