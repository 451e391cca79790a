"""One decoder layer of Mistral 7B's shape, on a sequence with no earlier context: block FP8 beside bf16.

Both share their attention, in bf16. The peer's norms and activation are fused by torch.compile.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import triplane as tp
from benchmarks.cuda import CudaCase, Inputs, Method, normal
from benchmarks.harness import Case
from benchmarks.library import angles, compiled_call, in_f64
from benchmarks.matmul import weights
from benchmarks.peers import torch_library, torch_quantize
from benchmarks.peers.torch_library import NORM_EPS
from triplane import kernels

WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD = 4096, 14336, 32, 8, 128
PROJECTIONS = [((HEADS + 2 * KV_HEADS) * HEAD, WIDTH), (WIDTH, WIDTH), (2 * HIDDEN, WIDTH), (WIDTH, HIDDEN)]
SHARED_INPUTS = 5
FP8_TOLERANCE = 0.15  # each of four projections rounds its input to three bits


def layer_inputs(tokens: int) -> Inputs:
    """The last layer's output and residual, the norms' weight, the rotation, and each projection's codes and scales."""
    shared = normal(tokens, WIDTH), normal(tokens, WIDTH), normal(WIDTH), *angles(tokens, HEAD)
    projections = []
    for n, k in PROJECTIONS:
        codes, scales = weights(n, k)
        projections += [codes, scales * 4 / k**0.5]  # keeps activations near 1
    return *shared, *projections


def with_bf16_weights(*inputs: Tensor) -> Inputs:
    pairs = zip(inputs[SHARED_INPUTS::2], inputs[SHARED_INPUTS + 1 :: 2], strict=True)
    return *inputs[:SHARED_INPUTS], *(torch_quantize.dequantize_blocks(*pair, torch.bfloat16) for pair in pairs)


def rotated(heads: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
    return torch_library.rotate(heads, positions, cache, interleaved=False).to(heads.dtype)


def attention(qkv: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
    qk, v = qkv.unflatten(1, (-1, HEAD)).split((HEADS + KV_HEADS, KV_HEADS), 1)
    q, k = compiled_call(rotated, qk, positions, cache).split((HEADS, KV_HEADS), 1)
    by_head = (x[None].transpose(1, 2) for x in (q, k, v))
    mixed = functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
    return mixed[0].transpose(0, 1).flatten(1)


def add_norm(x: Tensor, residual: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
    summed = x + residual
    return functional.rms_norm(summed, (WIDTH,), gains, NORM_EPS), summed


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return functional.silu(gate) * up


def bf16_layer(*inputs: Tensor) -> tuple[Tensor, Tensor]:
    x, residual, gains, positions, cache, qkv, output, gate_up, down = inputs
    x, residual = compiled_call(add_norm, x, residual, gains)
    x = attention(x @ qkv.T, positions, cache) @ output.T
    x, residual = compiled_call(add_norm, x, residual, gains)
    return compiled_call(silu_mul, x @ gate_up.T) @ down.T, residual


def fp8_layer(*inputs: Tensor) -> tuple[Tensor, Tensor]:
    x, residual, gains, positions, cache = inputs[:SHARED_INPUTS]
    qkv, output, gate_up, down = zip(inputs[SHARED_INPUTS::2], inputs[SHARED_INPUTS + 1 :: 2], strict=True)

    def project(codes: Tensor, scales: Tensor, weight: tuple[Tensor, Tensor]) -> Tensor:
        return kernels.scaled_mm(codes, weight[0], scales, weight[1], dtype=tp.bf16)

    codes, scales, residual = kernels.rms_norm_quantize(x, gains, NORM_EPS, residual)
    x = kernels.linear(attention(project(codes, scales, qkv), positions, cache), *output)
    codes, scales, residual = kernels.rms_norm_quantize(x, gains, NORM_EPS, residual)
    codes, scales = kernels.silu_mul_quantize(*project(codes, scales, gate_up).chunk(2, 1))
    return project(codes, scales, down), residual


def layers() -> Iterator[Case]:
    for tokens in (16, 2048):
        yield CudaCase(
            label=f"{tokens} tokens",
            make_inputs=partial(layer_inputs, tokens),
            reference=lambda *inputs: in_f64(bf16_layer, *with_bf16_weights(*inputs)),
            tolerance=FP8_TOLERANCE,
            ours=fp8_layer,
            peers={"bf16": [Method(bf16_layer, with_bf16_weights)]},
        )
