"""The GPU cases for the affine, RoPE, fused, sharded, repack and mel kernels, and for int8_linear."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from benchmarks.copy_speed import CudaCopyCase, OpenClCopyCase
from benchmarks.cuda import Call, CudaCase, Inputs, Method, normal
from benchmarks.devices import opencl_device
from benchmarks.harness import Case, as_tuple
from benchmarks.peers import torch_library as plain
from benchmarks.peers import torch_quantize, triton_library
from benchmarks.peers.torch_library import MEL_EPS, MULTIPLIER, NORM_EPS, SCALE, ZERO_POINT
from triplane import kernels

COLS = 7168
HEADS, HEAD = 56, 128  # as many channels as a row has columns
LATENT_HEADS, LATENT_ROPE, LATENT_NOPE = 128, 64, 512  # DeepSeek-V3's attention
TRITON_TILINGS = ((512, 2), (1024, 4), (2048, 4))  # elements of one program, and its warps
STEP_TOLERANCE = 1e-2  # where sums are rounded in another order, a few codes move by one step
RESIDUAL_TOLERANCE = 3e-2  # torch.compile does not round the sum to bf16, which moves one code in twenty


def matrices(count: int, rows: int) -> Inputs:
    return tuple(normal(rows, COLS) for _ in range(count))


def affine_inputs(rows: int) -> Inputs:
    return normal(rows, COLS), torch.full((1,), SCALE, device="cuda")


def byte_inputs(rows: int) -> Inputs:
    return (torch.randint(256, (rows, COLS), dtype=torch.uint8, device="cuda"),)


def channel_inputs(rows: int) -> Inputs:
    return *byte_inputs(rows), torch.rand(rows, device="cuda") + 0.5, normal(rows, dtype=torch.float32)


def angles(tokens: int, dim: int) -> Inputs:
    turns = torch.rand(tokens, dim // 2, device="cuda") * 7
    return torch.randperm(tokens, device="cuda"), torch.cat((turns.cos(), turns.sin()), 1)


def rope_inputs(tokens: int) -> Inputs:
    return normal(tokens, 64, HEAD), *angles(tokens, HEAD)


def latent_inputs(tokens: int) -> Inputs:
    rotated, unrotated = ([normal(tokens, h, dim) for h in (LATENT_HEADS, 1)] for dim in (LATENT_ROPE, LATENT_NOPE))
    return *rotated, *angles(tokens, LATENT_ROPE), *unrotated


def norm_inputs(residuals: int, rows: int) -> Inputs:
    return normal(rows, COLS), normal(COLS), *matrices(residuals, rows)


def shard_inputs(rows: int) -> Inputs:
    shard = normal(rows, COLS)
    return shard, plain.shard_statistics(shard), torch_quantize.largest_code()


def attention_inputs(dtype: torch.dtype, rows: int) -> Inputs:
    batch = max(rows // 2048, 1)
    return (normal(batch, HEADS, rows // batch, HEAD, dtype=dtype),)


def mask_inputs(rows: int) -> Inputs:
    return (normal(1, 1, rows, COLS, dtype=torch.float16),)


def compiled_call(function: Call, *inputs: Any, exact: bool = False) -> Any:
    """A peer that need not give our bytes keeps Inductor's faster division."""
    return torch_quantize.compiled(function, exact)(*inputs)


def in_f64(function: Call, *inputs: Any) -> Any:
    return tuple(result.float().double() for result in as_tuple(function(*inputs)))


@dataclass(frozen=True)
class Workload:
    """A memory-bound kernel, whose inputs follow from a row count."""

    make_inputs: Callable[[int], Inputs]
    row_bytes: float  # read and written
    plain: Call
    ours: Call
    tolerance: float = 0.0
    large_rows: int = 16384

    def case(self, make: Callable[..., Case], rows: int) -> Case:
        return make(
            label=f"{self.plain.__name__} {rows}",
            moved_bytes=int(rows * self.row_bytes),
            make_inputs=partial(self.make_inputs, rows),
            reference=partial(in_f64, self.plain) if self.tolerance else self.plain,
            tolerance=self.tolerance,
            ours=self.ours,
        )

    def compile_peer(self) -> dict[str, list[Method]]:
        return {"compile": [Method(partial(compiled_call, self.plain, exact=not self.tolerance))]}

    def triton_peer(self) -> dict[str, list[Method]]:
        name = self.plain.__name__
        call = getattr(triton_library, name, None) or partial(triton_library.repack, name.removeprefix("repack_"))
        return {"Triton": [Method(partial(call, size=size, warps=warps)) for size, warps in TRITON_TILINGS]}


GROUP_SCALES = 4 * COLS / 128
RMS_NORM = Workload(
    partial(norm_inputs, 0), 3 * COLS + GROUP_SCALES, plain.rms_norm_quantize, kernels.rms_norm_quantize, STEP_TOLERANCE
)
SILU_MUL = Workload(
    partial(matrices, 2), 5 * COLS + GROUP_SCALES, plain.silu_mul_quantize, kernels.silu_mul_quantize, STEP_TOLERANCE
)
WORKLOADS = [
    Workload(
        affine_inputs,
        3 * COLS,
        plain.quantize_affine,
        lambda x, _, **out: kernels.quantize_affine(x, SCALE, ZERO_POINT, **out),
    ),
    Workload(
        byte_inputs,
        5 * COLS,
        plain.dequantize_affine,
        partial(kernels.dequantize_affine, scale=SCALE, zero_point=ZERO_POINT),
        large_rows=10240,
    ),
    Workload(channel_inputs, 5 * COLS + 8, plain.dequantize_channels, kernels.dequantize_affine, large_rows=10240),
    Workload(
        partial(matrices, 1), 3 * COLS, plain.quantize_scaled, partial(kernels.quantize_scaled, multiplier=MULTIPLIER)
    ),
    Workload(
        rope_inputs,
        3 * 64 * HEAD + 4 * HEAD + 8,
        plain.rope_quantize,
        partial(kernels.rope_quantize, multiplier=MULTIPLIER, interleaved=False),
        STEP_TOLERANCE,
    ),
    Workload(
        latent_inputs,
        3 * (LATENT_HEADS + 1) * (LATENT_ROPE + LATENT_NOPE) + 4 * LATENT_ROPE + 8,
        plain.qk_rope_quantize,
        lambda *x, **out: kernels.qk_rope_quantize(x[0], x[1], x[2], x[3], MULTIPLIER, MULTIPLIER, *x[4:], **out),
        STEP_TOLERANCE,
        large_rows=1536,
    ),
    RMS_NORM,
    Workload(
        partial(norm_inputs, 1),
        7 * COLS + GROUP_SCALES,
        plain.add_rms_norm_quantize,
        lambda x, weight, residual, **out: kernels.rms_norm_quantize(x, weight, NORM_EPS, residual, **out),
        RESIDUAL_TOLERANCE,
        large_rows=8192,
    ),
    SILU_MUL,
    Workload(
        partial(matrices, 1),
        2 * COLS,
        plain.shard_statistics,
        lambda shard, **out: kernels.shard_statistics(shard, (0, 0), shard.shape, **out),
        large_rows=20480,
    ),
    Workload(
        shard_inputs,
        3 * COLS,
        plain.quantize_shard,
        lambda shard, statistics, _, **out: kernels.quantize_shard(shard, statistics, (0, 0), shard.shape, **out),
    ),
    Workload(partial(attention_inputs, torch.float32), 6 * COLS, plain.repack_q, kernels.repack_q, large_rows=8192),
    Workload(partial(attention_inputs, torch.float16), 4 * COLS, plain.repack_k, kernels.repack_k, large_rows=12288),
    Workload(partial(attention_inputs, torch.float16), 4 * COLS, plain.repack_v, kernels.repack_v, large_rows=12288),
    Workload(mask_inputs, 4 * COLS, plain.repack_mask, kernels.repack_mask, large_rows=12288),
]


def large_cuda() -> Iterator[Case]:
    for work in WORKLOADS:
        floor = 0.95 if work.plain in (plain.quantize_scaled, plain.quantize_shard) else 0.9
        yield work.case(partial(CudaCopyCase, peers={}, floor=floor), work.large_rows)


def large_opencl() -> Iterator[Case]:
    case = partial(OpenClCopyCase, device=opencl_device(cpu=False), peers={}, floor=0.8)
    return (work.case(case, work.large_rows) for work in WORKLOADS)


def small() -> Iterator[Case]:
    for work in WORKLOADS:
        yield from (work.case(partial(CudaCase, peers=work.triton_peer() | work.compile_peer()), m) for m in (16, 512))


def mel_inputs(frames: int, bands: int) -> Inputs:
    """Triangular filters, evenly spaced on the mel scale up to 8 kHz, over the bins of a 512-point transform."""
    edges = 700 * (10 ** (torch.linspace(0, 2840, bands + 2, device="cuda")[:, None] / 2595) - 1)
    hertz, widths = torch.linspace(0, 8000, 257, device="cuda"), edges.diff(dim=0)
    filters = torch.minimum((hertz - edges[:-2]) / widths[:-1], (edges[2:] - hertz) / widths[1:]).clamp(min=0)
    return normal(frames, 257, dtype=torch.float32).square(), filters


def int8_inputs(m: int, n: int, k: int) -> Inputs:
    w = torch.randint(-128, 128, (n, k), dtype=torch.int8, device="cuda")
    return normal(m, k), w, torch.rand(n, device="cuda") + 0.5, normal(n, dtype=torch.float32).round()


def exact_int8_linear(x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
    return plain.int8_linear(x.double(), *weights)


def beside_compile() -> Iterator[Case]:
    for work, floor, sizes in ((RMS_NORM, 2.0, (512, 16384)), (SILU_MUL, 1.0, (16, 512, 16384))):
        yield from (work.case(partial(CudaCase, peers=work.compile_peer(), floor=floor), rows) for rows in sizes)
    for frames, bands in ((3001, 128), (60001, 80)):
        yield CudaCase(
            label=f"mel_project {frames}×257×{bands}",
            floor=1.0,
            make_inputs=partial(mel_inputs, frames, bands),
            reference=partial(in_f64, plain.mel_project),
            tolerance=1e-5,
            ours=partial(kernels.mel_project, eps=MEL_EPS),
            peers={"compile": [Method(partial(compiled_call, plain.mel_project))]},
        )
    forms = [Method(partial(compiled_call, form)) for form in (plain.int8_linear, plain.int8_linear_as_reduction)]
    for m in (1, 16):
        yield CudaCase(
            label=f"int8_linear {m}×14336×4096",
            floor=1.0,
            make_inputs=partial(int8_inputs, m, 14336, 4096),
            reference=exact_int8_linear,
            tolerance=4e-3,  # the first form rounds both the weights and the result to bf16
            ours=kernels.int8_linear,
            peers={"compile": forms},
        )
