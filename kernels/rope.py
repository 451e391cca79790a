"""Rotary position embedding with FP8 output, for up to four tensors in one launch."""

from math import gcd
from typing import Any

import triplane as tp
from triplane.kernels import checks
from triplane.kernels.affine import scaled_codes
from triplane.kernels.checks import Fp8, WideFloat
from triplane.kernels.chunks import STREAM_THREADS, Chunks, elementwise_chunks
from triplane.kernels.dense import untransposed

ROPE_PAIRS = 8  # For each thread. They may be in several heads, which share one read of the cache.
ROPE_RUN = 8  # Neighbouring elements that a thread loads together.


@tp.func
def _rotation_chunks(x: Any, dim: int, interleaved: bool) -> Chunks:
    """Runs of pairs."""
    pairs = gcd(dim // 2, (16 if tp.target.cpu else ROPE_RUN) // (2 if interleaved else 1))
    return Chunks((*x.shape[:2], dim // 2), pairs, min(tp.cdiv(ROPE_PAIRS, pairs), 4))


@tp.func
def _load_pairs(head: Any, pair: int, chunks: Chunks, interleaved: bool) -> Any:
    if interleaved:
        return head.load(2 * pair, count=2 * chunks.count, fill=0)
    return tuple(head.load(half + pair, count=chunks.count, fill=0) for half in (0, chunks.shape[2]))


@tp.func
def _rotate(
    places: Any, chunks: Chunks, x: Any, out: Any, multiplier: tp.f32, positions: Any, cache: Any, interleaved: bool
) -> None:
    token, pair, half = places[0][0], places[0][2], chunks.shape[2]
    if token < x.shape[0]:
        position = positions[token]
        loaded = tuple(_load_pairs(x[place[:2]], pair, chunks, interleaved) for place in places)
        cos, sin = (cache.checked[position].load(at + pair, count=chunks.count).astype(tp.f32) for at in (0, half))
        for place, values in zip(places, loaded, strict=True):
            u, v = (part.astype(tp.f32) for part in ((values[0::2], values[1::2]) if interleaved else values))
            rotated = (u * cos - v * sin, v * cos + u * sin)
            if interleaved:
                woven = tp.vector(part[i] for i in range(chunks.count) for part in rotated)
                out.store(*place[:2], 2 * pair, value=scaled_codes(woven, multiplier, out.dtype), clip=True)
            else:
                for at, part in zip((0, half), rotated, strict=True):
                    out.store(*place[:2], at + pair, value=scaled_codes(part, multiplier, out.dtype), clip=True)


@tp.kernel(checked=False, aliasing=False)
def rope_quantize_kernel(
    positions: tp.Tensor[tp.i32 | tp.u32 | tp.i64],
    cache: tp.Tensor[WideFloat],
    q_multiplier: tp.f32,
    kv_multiplier: tp.f32,
    dim: tp.Comptime[int],
    interleaved: tp.Comptime[bool],
    q: tp.Tensor[WideFloat],
    q_out: tp.Tensor[Fp8],
    k: tp.Tensor[WideFloat] | None = None,
    k_out: tp.Tensor[Fp8] | None = None,
    q_nope: tp.Tensor[WideFloat] | None = None,
    q_nope_out: tp.Tensor[Fp8] | None = None,
    k_nope: tp.Tensor[WideFloat] | None = None,
    k_nope_out: tp.Tensor[Fp8] | None = None,
) -> None:
    tp.require(cache.shape[1] >= dim, f"a row of cache must hold {dim // 2} cosines and then {dim // 2} sines")
    every_part: tuple[tuple[Any, ...], ...] = (
        ("q", q, q_out, q_multiplier, None),
        ("k", k, k_out, kv_multiplier, None),
        ("q_nope", q_nope, q_nope_out, q_multiplier, q),
        ("k_nope", k_nope, k_nope_out, kv_multiplier, k),
    )
    parts = tuple(part for part in every_part if part[1] is not None)
    for name, x, out, _, beside in tp.unroll(parts):
        tp.require(out.shape == x.shape, f"the output for {name} must have its shape")
        if beside is None:
            tp.require(x.shape[0] == positions.shape[0], f"positions must have one entry for each token of {name}")
            tp.require(x.shape[2] == dim, f"{name} must have heads of {dim} channels")
        else:
            tp.require(x.shape[:2] == beside.shape[:2], f"{name} must have the tokens and heads of {name[0]}")
    cuts = tuple(
        _rotation_chunks(x, dim, interleaved) if beside is None else elementwise_chunks(x, out)
        for _, x, out, _, beside in parts
    )
    groups = tuple(chunks.groups() for chunks in cuts)
    tp.dispatch(sum(groups), STREAM_THREADS)
    tp.await_previous()
    tp.release_next()
    for number, (_, x, out, multiplier, beside) in tp.unroll(enumerate(parts)):
        group = tp.group_id.x - sum(groups[:number])
        if 0 <= group < groups[number]:
            places = cuts[number].places(max(group, 0))
            if beside is None:
                _rotate(places, cuts[number], x, out, multiplier, positions, cache, interleaved)
            else:
                _scale(places, cuts[number], x, out, multiplier)


@tp.func
def _scale(places: Any, chunks: Chunks, x: Any, out: Any, multiplier: tp.f32) -> None:
    chunks.map(places, lambda values: scaled_codes(values, multiplier, out.dtype), x, out)


def _launch(
    inputs: dict[str, Any],
    outs: tuple[Any, ...],
    positions: Any,
    cache: Any,
    multipliers: tuple[float, float],
    interleaved: bool,
    dtype: tp.DType,
) -> tuple[Any, ...]:
    checks.one_of("dtype", dtype, checks.FP8)
    checks.shape_of("positions", positions, 1)
    checks.shape_of("cache", cache, 2)
    tensors: list[Any] = []
    for (name, x), out in zip(inputs.items(), outs, strict=True):
        result = checks.result(out, checks.shape_of(name, x, 3), dtype, x)
        tensors += untransposed(x), result
    if (dim := int(tensors[0].shape[2])) % 2 or not dim:
        raise ValueError(f"{next(iter(inputs))} must have a positive, even number of channels, not {dim}")
    rope_quantize_kernel(positions, cache, *multipliers, dim, bool(interleaved), *tensors)
    return tuple(tensors[1::2])


@tp.host_function
def rope_quantize(
    x: Any,
    positions: Any,
    cache: Any,
    multiplier: float,
    interleaved: bool = True,
    dtype: tp.DType = tp.e4m3,
    *,
    out: Any = None,
) -> Any:
    """The FP8 codes of `x` [tokens, heads, D], rotated by each token's position and times `multiplier`.

    A row of `cache` has D/2 cosines, then D/2 sines. A pair is two neighbours, or without `interleaved`, D/2 apart.
    """
    multiplier = checks.finite("multiplier", multiplier)
    return _launch({"x": x}, (out,), positions, cache, (multiplier, multiplier), interleaved, dtype)[0]


@tp.host_function
def qk_rope_quantize(
    q: Any,
    k: Any,
    positions: Any,
    cache: Any,
    q_multiplier: float,
    kv_multiplier: float,
    q_nope: Any = None,
    k_nope: Any = None,
    interleaved: bool = True,
    dtype: tp.DType = tp.e4m3,
    *,
    out: Any = None,
) -> tuple[Any, ...]:
    """`rope_quantize` of `q` and `k`, then `quantize_scaled` of their unrotated parts if given, in one launch."""
    if (q_nope is None) != (k_nope is None):
        raise ValueError("give both q_nope and k_nope, or neither")
    inputs = {"q": q, "k": k} if q_nope is None else {"q": q, "k": k, "q_nope": q_nope, "k_nope": k_nope}
    multipliers = checks.finite("q_multiplier", q_multiplier), checks.finite("kv_multiplier", kv_multiplier)
    return _launch(inputs, checks.parts(out, len(inputs)), positions, cache, multipliers, interleaved, dtype)
