"""Chooses a schedule from the device's capabilities and a model of what each would cost."""

import functools
import itertools
from collections.abc import Callable, Iterator
from math import gcd
from typing import Any, NamedTuple

import triplane as tp
from triplane.kernels import checks
from triplane.kernels.matmul.decode import Decode
from triplane.kernels.matmul.dots import Dots, dots_for
from triplane.kernels.matmul.hopper import STEP, WIDEST_PRODUCT, Hopper
from triplane.kernels.matmul.planes import Planes
from triplane.kernels.matmul.scalar import Scalar
from triplane.kernels.matmul.scales import TURNS, fetched_blocks

DECODE_ROWS = 16
PLANES_THAT_FIT = {1: 16, 2: 8, 3: 6, 4: 4}  # In a decode group, by how many groups share a processor's registers.
EARLY_BYTES = 3_000_000
EAGER_ROWS = 1024  # With fewer, loads are often late, and a stage that is freed later delays them more.


class Task(NamedTuple):
    """All that the choice depends on."""

    target: tp.Target
    processors: int
    m: int
    n: int
    k: int
    a_dtype: tp.DType
    w_dtype: tp.DType
    scale_step: int  # So many elements of k are sure to share both scales; 0 if there are none.
    scale_rows: int  # Rows of w that share a scale.
    operands_aligned: bool
    out_staged: bool  # Whether the output has two-byte elements in rows that the copy engine can write.
    after_quantizer: bool = False


class Refused(ValueError):
    """A strategy that the device or the arguments rule out."""


def _require(condition: Any, reason: str) -> None:
    if not condition:
        raise Refused(reason)


def _require_step(task: Task, step: int) -> None:
    _require(task.a_dtype.bits == 8, f"the input is {task.a_dtype}, not an 8-bit type")
    _require(task.scale_step % step == 0, f"both blocks must be a multiple of {step} wide")


def _hopper_tiles(task: Task) -> Iterator[tuple[int, int, int]]:
    """The rows, columns and depth of every tile that fits the registers."""
    narrow = [(32, 4), (48, 4), (64, 4), *((cols, 2) for cols in range(48, 129, 16))]
    wide = [(cols, 1) for cols in (144, 160, 176, 192, 224, 256)]
    for rows, (cols, depth) in itertools.product((64, 128), narrow + wide):
        if rows <= max(task.m + 32, 64) and (cols * depth <= 128 or not _loads_each_scale(task, cols)):
            yield rows, cols, depth


def _loads_each_scale(task: Task, cols: int) -> bool:
    return bool(task.scale_step) and not fetched_blocks(cols, task.scale_rows)


def hopper_schedules(task: Task) -> Iterator[Hopper]:
    """Every tile, with each way for groups to work together."""
    teams = [("", 1), ("a", 1), ("w", 1), ("", 2), ("", 3), ("", 4)]
    a_rows, steps = 16 * tp.cdiv(task.m, 16) if task.m <= 48 else 0, tp.cdiv(task.k, STEP)
    for (rows, cols, depth), (multicast, splits) in itertools.product(_hopper_tiles(task), teams):
        can_split = depth > 1 and splits * depth <= steps
        if (splits == 1 or can_split) and (multicast != "a" or depth == 1):
            # Memory is idle while a small quantizer runs, for about as long as these bytes take.
            early = min(EARLY_BYTES // (task.n * STEP * splits + 1) + 1, 16) * (task.after_quantizer and task.m <= 64)
            would_spill = depth > 2 or (depth == 2 and cols > 80) or _loads_each_scale(task, cols)
            unrolled = not would_spill and splits == 1 and steps % (TURNS * depth) == 0
            eager = cols > WIDEST_PRODUCT and task.w_dtype.is_float and task.m > EAGER_ROWS
            schedule = Hopper(rows, cols, depth, multicast, splits, task.out_staged, a_rows, early, unrolled, eager)
            if schedule.stages >= 3:
                yield schedule


def hopper_clocks(task: Task, schedule: Hopper) -> float:
    """The constants were fitted to an H100. Costs that overlap are joined by a norm, which is near their maximum."""
    rows, cols, (down, across), splits = schedule.rows, schedule.cols, schedule.pair, schedule.splits
    cluster, loaded = down * across * splits, schedule.a_rows or rows
    tiles = tp.cdiv(task.m, rows * down) * tp.cdiv(task.n, cols * across)
    # Large clusters do not fill every block of processors.
    at_once = max((task.processors if cluster <= 2 else task.processors * 10 // 11) // cluster, 1)
    scaling = 7.7 * (cols // gcd(cols, task.scale_rows) if task.scale_step else 0)
    shared_memory = rows // 64 * (39 * schedule.waves + cols + scaling) + loaded + cols
    consumer = 2.7 * cols + 110 * schedule.waves / schedule.depth + 2 * scaling
    cache = min(tiles, at_once) * cluster * (loaded / across + cols / down) / 72
    step = (shared_memory**8 + consumer**8 + cache**8) ** (1 / 8)
    if schedule.multicast == "w" and schedule.depth == 1:
        step *= 0.98  # Large tiles run at the power limit, and a shared load draws less.
    steps = tp.cdiv(tp.cdiv(task.k, STEP * schedule.depth), splits) * schedule.depth
    busy = tp.cdiv(tiles, at_once) * (steps * step + rows * cols / 4.1)
    start = 2900 * (splits > 1) + 710 * (down * across > 1) + 0.18 * schedule.depth * (loaded + cols)
    return float((busy**6 + (task.n * task.k / 1500) ** 6) ** (1 / 6) + start)


def _hopper(task: Task) -> Hopper:
    _require(task.target.hopper, "it needs a Hopper GPU under CUDA")
    _require_step(task, STEP)
    _require(task.operands_aligned, "the rows of both operands must be dense, and start on 16 bytes")
    return min(hopper_schedules(task), key=functools.partial(hopper_clocks, task))


def has_matrix_decode(task: Task) -> bool:
    return task.target.ptx >= 80 and task.a_dtype.bits == 8 and task.scale_step % STEP == 0


def _decode(task: Task) -> Decode | Dots:
    if has_matrix_decode(task):
        rows = 16 if tp.cdiv(task.n, 16) <= task.processors else 32
        # More planes keep more loads in flight, but all groups should run at once, and each plane take two steps.
        planes = PLANES_THAT_FIT.get(tp.cdiv(tp.cdiv(task.n, rows), task.processors), 8)
        return Decode(8 if task.m <= 8 else 16, rows, min(planes, max(task.k // (2 * STEP), 4)))
    return dots_for(task.target, task.m)


def _planes(task: Task, *, carrier: bool) -> Planes:
    _require_step(task, 32)
    target, size = task.target, 2 if carrier else 1
    _require(task.w_dtype.is_float or not carrier, "integer sums are not exact in f16 matrices")
    if not carrier:
        _require(target.matrix_shapes(task.a_dtype, task.w_dtype), f"the device has no matrix unit for {task.w_dtype}")
    shared_k, is_large = gcd(task.scale_step, 128), _is_large(task)
    if not target.ptx:
        return Planes(64, 64, 32, 32, 32, 2, shared_k // 32, carrier)
    if is_large and not carrier:
        # Small stages leave room for a second group on the processor, even in OpenCL's 48 KiB.
        return Planes(128, 64, 32, 64, step := min(shared_k, 64), 3, shared_k // step)
    tile = (128, 128, 64, 32) if is_large else (64, 64, 32, 32)
    steps = (gcd(shared_k, longest) for longest in (128, 64, 32))
    step = next(step for step in steps if 2 * sum(tile[:2]) * (step * size + 16) <= target.shared_bytes)
    # A large carrier holds the next codes in registers, and has none left to unroll over stages.
    return Planes(*tile, step, 2, 1 if is_large else shared_k // step, carrier)


def _is_large(task: Task) -> bool:
    return bool(tp.cdiv(task.m, 128) * tp.cdiv(task.n, 128) >= task.processors)


def _scalar(task: Task) -> Scalar:
    if task.target.cpu and task.target.shared_bytes >= 128 * 1024:
        return Scalar(128, 4, 16, 64)
    return Scalar(128, 8, 8, 16) if _is_large(task) else Scalar(64, 4, 4, 32)


STRATEGIES: dict[str, Callable[[Task], Any]] = {
    "hopper": _hopper,
    "decode": _decode,
    "native": functools.partial(_planes, carrier=False),
    "carrier": functools.partial(_planes, carrier=True),
    "scalar": _scalar,
}


@functools.lru_cache(maxsize=4096)
def choose(task: Task, strategy: str = "auto") -> Any:
    checks.one_of("strategy", strategy, ("auto", *STRATEGIES))
    if not task.k:
        return _scalar(task)  # It only writes the epilogue of zero.
    if strategy != "auto":
        try:
            return STRATEGIES[strategy](task)
        except Refused as reason:
            raise ValueError(f"strategy {strategy!r} cannot run on {task.target.name}: {reason}") from None
    if task.m <= DECODE_ROWS // 2:
        return _decode(task)
    matrices = ["native", "carrier"] if task.target.matrix_shapes(tp.f16, tp.f16) else ["native"]
    for name in ("hopper", *["decode"] * (task.m <= DECODE_ROWS), *matrices):
        try:
            return STRATEGIES[name](task)
        except Refused:
            continue
    return _scalar(task)


def is_aligned(layout: tp.Layout) -> bool:
    """Whether the copy engine can take the matrix."""
    return layout.alignment == 16 and (layout.strides[0] > 0 or layout.shape[0] <= 1)


def task_for(a: Any, w: Any, out: Any, scale_step: int = 0, scale_rows: int = 1) -> Task:
    """Takes the layouts of the three matrices."""
    device, (m, k) = w.device, a.shape
    aligned, staged = is_aligned(a) and is_aligned(w), is_aligned(out) and out.dtype.bits == 16
    return Task(
        device.target, device.processors, m, w.shape[0], k, a.dtype, w.dtype, scale_step, scale_rows, aligned, staged
    )
