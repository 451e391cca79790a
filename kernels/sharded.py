"""`quantize_blocks` of a matrix that is cut into shards, whose edges need not follow its blocks."""

from math import gcd
from typing import Any

import triplane as tp
from triplane.kernels import checks
from triplane.kernels.blocks import Block, dispatch_teams, tiling_for
from triplane.kernels.checks import Fp8, WideFloat
from triplane.kernels.chunks import Chunks
from triplane.kernels.dense import untransposed
from triplane.kernels.quantize import largest_with_margin, require_block_scales
from triplane.kernels.scaling import F32, block_scale, encode

SHARD_ROWS = 2  # For each thread. They lie in one block, and so share its scale.
SHARD_RUN = 8
MAX_EXTENT = 2**62


@tp.func
def _require_origin(shard: Any, statistics: Any, top: int, left: int, block: Any, aligned: int) -> None:
    tp.require(top >= 0, "top must not be negative")
    tp.require(left >= 0, "left must not be negative")
    tp.require(left % aligned == 0, f"left must be a multiple of {aligned}")
    tp.require(statistics.shape[0] == 2, "statistics must have two planes")
    for axis, first in tp.unroll(enumerate((top, left))):
        blocks = tp.cdiv(first + shard.shape[axis], block[axis])
        tp.require(blocks <= statistics.shape[axis + 1], "statistics must cover the shard")


@tp.kernel(checked=False, aliasing=False)
def shard_statistics_kernel(
    shard: tp.Tensor[WideFloat],
    statistics: tp.Tensor[tp.f32],
    top: tp.index,
    left: tp.index,
    block: tp.Comptime[tuple[int, int]] = (128, 128),
    aligned: tp.Comptime[int] = 16,
) -> None:
    _require_origin(shard, statistics, top, left, block, aligned)
    tiling = tiling_for(block, tp.target)
    block_row, block_col = dispatch_teams(statistics.shape[1:], tiling.team, tiling.threads)
    share = Block(shard, block_row * block[0] - top, block_col * block[1] - left, tiling)
    peak = share.peak()[0]
    invalid = not peak <= F32.max
    if invalid if tiling.team == 1 else tp.plane.any(invalid) if tiling.team <= tp.PLANE else tp.uniform(invalid):
        peak = share.peak(finite_only=True)[0]
    if share.is_leader():
        statistics.store(0, block_row, block_col, value=peak, clip=True)
        statistics.store(1, block_row, block_col, value=tp.f32(invalid), clip=True)


@tp.kernel(checked=False, aliasing=False)
def quantize_shard_kernel(
    shard: tp.Tensor[WideFloat],
    statistics: tp.Tensor[tp.f32],
    codes: tp.Tensor[Fp8],
    scales: tp.Tensor[tp.f32],
    top: tp.index,
    left: tp.index,
    largest: tp.f32,
    block: tp.Comptime[tuple[int, int]] = (128, 128),
    aligned: tp.Comptime[int] = 16,
    power_of_two: tp.Comptime[bool] = False,
) -> None:
    _require_origin(shard, statistics, top, left, block, aligned)
    above, before = top % block[0], left % block[1]
    tp.require(codes.shape == (above + shard.shape[0], before + shard.shape[1]), "codes must be the padded shard")
    require_block_scales("scales", scales, codes.shape, block)
    chunks = Chunks(codes.shape, gcd(block[1], 16 if tp.target.cpu else SHARD_RUN), gcd(block[0], SHARD_ROWS))
    places = chunks.dispatch()
    loaded = chunks.load(shard.tile((-above, -before), codes.shape), places)
    block_row, block_col = places[0][0] // block[0], places[0][1] // block[1]
    peak, invalid = (
        statistics.load(plane, top // block[0] + block_row, left // block[1] + block_col, fill=0) for plane in range(2)
    )
    scale = block_scale(peak if invalid == 0 else 0, largest, power_of_two)
    for place, values in zip(places, loaded, strict=True):
        codes.store(*place, value=encode(values, scale, codes.dtype), clip=True)
    if places[0] == (block_row * block[0], block_col * block[1]):
        scales.store(block_row, block_col, value=scale, clip=True)


def _placement(shard: Any, origin: Any, shape: Any, block: Any) -> tuple[tuple[int, int], ...]:
    """The origin, the block, and how many blocks the whole matrix has."""
    rows, cols = checks.shape_of("shard", shard, 2)
    origin, shape = checks.pair("origin", origin, 0, MAX_EXTENT), checks.pair("shape", shape, 0, MAX_EXTENT)
    block = checks.pair("block", block)
    if origin[0] + rows > shape[0] or origin[1] + cols > shape[1]:
        raise ValueError(f"a shard of shape {(rows, cols)} at origin {origin} does not fit in shape {shape}")
    return origin, block, (tp.cdiv(shape[0], block[0]), tp.cdiv(shape[1], block[1]))


@tp.host_function
def shard_statistics(
    shard: Any, origin: tuple[int, int], shape: tuple[int, int], block: tuple[int, int] = (128, 128), *, out: Any = None
) -> Any:
    """For each block of the whole matrix, the shard's largest finite magnitude, and 1 if it has a NaN or infinity.

    The result is f32 [2, block rows, block columns]. Merge the shards' results with an elementwise maximum.
    """
    origin, block, blocks = _placement(shard, origin, shape, block)
    out = checks.result(out, (2, *blocks), tp.f32, shard)
    shard_statistics_kernel(shard, out, *origin, block, gcd(origin[1], 16))
    return out


@tp.host_function
def quantize_shard(
    shard: Any,
    statistics: Any,
    origin: tuple[int, int],
    shape: tuple[int, int],
    block: tuple[int, int] = (128, 128),
    dtype: tp.DType = tp.e4m3,
    power_of_two: bool = False,
    margin: int = 0,
    *,
    out: Any = None,
) -> tuple[Any, Any]:
    """The shard's part of `quantize_blocks`, from merged statistics. Zeros pad it up and left to a block's edge."""
    origin, block, blocks = _placement(shard, origin, shape, block)
    if checks.shape_of("statistics", statistics) != (2, *blocks):
        raise ValueError(f"statistics must have shape {(2, *blocks)}, not {tuple(statistics.shape)}")
    largest, (codes, scales) = largest_with_margin(dtype, margin), checks.parts(out)
    rows, cols = origin[0] % block[0] + shard.shape[0], origin[1] % block[1] + shard.shape[1]
    codes = checks.result(codes, (rows, cols), dtype, shard)
    scales = checks.result(scales, (tp.cdiv(rows, block[0]), tp.cdiv(cols, block[1])), tp.f32, shard)
    quantize_shard_kernel(
        untransposed(shard), statistics, codes, scales, *origin, largest, block, gcd(origin[1], 16), bool(power_of_two)
    )
    return codes, scales


def _merge(statistics: Any, process_group: Any) -> None:
    import torch.distributed

    # CuPy and PyOpenCL arrays go through the host, which orders their queues with torch's. Statistics are small.
    on_host = statistics.get() if hasattr(statistics, "get") else statistics
    own = torch.as_tensor(on_host)
    merged = own.cuda() if torch.distributed.get_backend(process_group) == "nccl" and not own.is_cuda else own
    torch.distributed.all_reduce(merged, torch.distributed.ReduceOp.MAX, process_group)
    own.copy_(merged)
    if on_host is not statistics:
        statistics.set(on_host)


def quantize_sharded(
    shard: Any,
    origin: tuple[int, int],
    shape: tuple[int, int],
    block: tuple[int, int] = (128, 128),
    dtype: tp.DType = tp.e4m3,
    power_of_two: bool = False,
    margin: int = 0,
    process_group: Any = None,
    *,
    out: Any = None,
) -> tuple[Any, Any]:
    """`quantize_shard`, with statistics merged over a `torch.distributed` group. Every member must call it."""
    statistics = shard_statistics(shard, origin, shape, block)
    _merge(statistics, process_group)
    return quantize_shard(shard, statistics, origin, shape, block, dtype, power_of_two, margin, out=out)
