"""The GPU cases for quantize_rows, quantize_blocks and dequantize_blocks."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import triplane as tp
from benchmarks.copy_speed import CudaCopyCase, OpenClCopyCase
from benchmarks.cuda import CudaCase, Inputs, Method, normal
from benchmarks.devices import opencl_device
from benchmarks.harness import Case
from benchmarks.peers import torch_quantize, triton_quantize
from triplane import kernels

KERNELS = ("quantize_rows", "quantize_blocks", "dequantize_blocks")
LARGE = [(32768, 7168, torch.bfloat16), (28001, 5120, torch.float32)]
SMALL = [(16, 7168, torch.bfloat16), (512, 7168, torch.bfloat16)]
TYPE_NAMES = {torch.bfloat16: "bf16", torch.float32: "f32"}

reference_rows = partial(torch_quantize.quantize, torch_quantize.quantize_rows)
reference_blocks = partial(torch_quantize.quantize, torch_quantize.quantize_blocks)


def values(rows: int, cols: int, dtype: torch.dtype = torch.bfloat16) -> Inputs:
    return (normal(rows, cols, dtype=dtype),)


def quantized_blocks(rows: int, cols: int) -> Inputs:
    return tuple(reference_blocks(*values(rows, cols)))


def dequantize_to(type_name: str, codes: Any, scales: Any, **options: Any) -> Any:
    return kernels.dequantize_blocks(codes, scales, dtype=getattr(tp, type_name), **options)


def make_case(case: Callable[..., Case], kernel: str, rows: int, cols: int, dtype: torch.dtype) -> Case:
    """`dtype` is the type of the unquantized side."""
    scale_count = math.ceil(rows / (1 if kernel == "quantize_rows" else 128)) * cols // 128
    case = partial(
        case,
        label=f"{kernel} {TYPE_NAMES[dtype]} {rows}×{cols}",
        moved_bytes=rows * cols * (dtype.itemsize + 1) + 4 * scale_count,
    )
    if kernel == "dequantize_blocks":
        return case(
            make_inputs=partial(quantized_blocks, rows, cols),
            reference=partial(torch_quantize.dequantize_blocks, dtype=dtype),
            ours=partial(dequantize_to, TYPE_NAMES[dtype]),
        )
    return case(
        make_inputs=partial(values, rows, cols, dtype),
        reference=reference_rows if kernel == "quantize_rows" else reference_blocks,
        ours=getattr(kernels, kernel),
    )


def peers_of(kernel: str, dtype: torch.dtype) -> dict[str, list[Method]]:
    tuned: list[Callable[..., Any]]
    if kernel == "quantize_rows":
        tilings = ((2, 1), (8, 4), (16, 4), (32, 4), (32, 8))
        tuned = [partial(triton_quantize.quantize_rows, groups=groups, warps=warps) for groups, warps in tilings]
        compiled = partial(reference_rows, compile=True)
    elif kernel == "quantize_blocks":
        tuned = [partial(triton_quantize.quantize_blocks, warps=warps) for warps in (4, 8, 16)]
        compiled = partial(reference_blocks, compile=True)
    else:
        dequantize = partial(triton_quantize.dequantize_blocks, dtype=dtype)
        tuned = [
            partial(dequantize, tile_rows=rows, warps=warps) for rows, warps in ((4, 2), (16, 4), (32, 4), (64, 8))
        ]
        compiled = partial(torch_quantize.compiled_dequantize, dtype=dtype)
    return {"Triton": list(map(Method, tuned)), "compile": [Method(compiled)]}


def large_cuda() -> Iterator[Case]:
    for kernel in KERNELS:
        case = partial(CudaCopyCase, peers={}, floor=0.9 if kernel == "dequantize_blocks" else 0.95)
        yield from (make_case(case, kernel, *size) for size in LARGE)


def large_opencl() -> Iterator[Case]:
    case = partial(OpenClCopyCase, device=opencl_device(cpu=False), peers={}, floor=0.8)
    return (make_case(case, kernel, *size) for kernel in KERNELS for size in LARGE)


def small() -> Iterator[Case]:
    for kernel in KERNELS:
        for rows, cols, dtype in SMALL:
            yield make_case(partial(CudaCase, peers=peers_of(kernel, dtype)), kernel, rows, cols, dtype)
