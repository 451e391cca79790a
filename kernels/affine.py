"""Quantization by given scales: affine integer codes and their inverse, and FP8 codes under one multiplier."""

import math
from typing import Any

import triplane as tp
from triplane.kernels import checks
from triplane.kernels.checks import Fp8, WideFloat
from triplane.kernels.chunks import STREAM_ELEMENTS, Chunks, elementwise_chunks
from triplane.kernels.dense import untransposed
from triplane.kernels.scaling import divide

Byte = tp.u8 | tp.i8
ROUNDER = 1.5 * 2**23  # Adding it rounds to the nearest even integer, which the low bits then hold.


@tp.func
def _affine_codes(values: Any, scale: Any, zero_point: Any, dtype: tp.DType) -> Any:
    if len(tp.vector([scale])) > 1:
        shifted = values / scale + zero_point
    else:
        quotients = divide(values, abs(scale))
        quotients = tp.where(tp.isfinite(quotients), quotients, values * math.inf)
        shifted = tp.fma(quotients, tp.copysign(1.0, scale), zero_point)
    low = -128 if dtype is tp.i8 else 0
    clamped = tp.fmin(tp.fmax(shifted, low), low + 255)
    return tp.bitcast(clamped + ROUNDER, tp.i32).astype(dtype)


@tp.func
def _affine_values(codes: Any, scale: Any, zero_point: Any, dtype: tp.DType) -> Any:
    return ((codes - zero_point) * scale).astype(dtype)


@tp.func
def _flat_index(place: tuple[int, ...], shape: tuple[int, ...]) -> int:
    return place[0] if len(place) == 1 else _flat_index(place[:-1], shape[:-1]) * shape[-1] + place[-1]


@tp.func
def _map_affine(function: Any, x: Any, out: Any, scale: Any, zero_point: Any, scales: Any, zero_points: Any) -> None:
    tp.require(out.shape == x.shape, "out must have the shape of the input")
    grouped = zero_points if scales is None else scales
    # A quantizer takes the reciprocal of each run's scale, which one long run repays best.
    is_long = scales is not None and out.dtype.itemsize == 1
    chunks = Chunks(x.shape, STREAM_ELEMENTS, 1) if is_long else elementwise_chunks(x, out)
    if grouped is None:
        chunks.map(
            chunks.dispatch(), lambda values: function(values.astype(tp.f32), scale, zero_point, out.dtype), x, out
        )
    else:
        groups = grouped.shape[0]
        tp.require(x.size == x.size // max(groups, 1) * groups, "the number of groups must divide the input's size")
        if zero_points is not None:
            tp.require(zero_points.shape == grouped.shape, "zero_points must have the shape of scales")
        length, places = max(x.size // max(groups, 1), 1), chunks.dispatch()
        firsts = tuple(_flat_index(place, x.shape) for place in places)
        loaded = chunks.load(x, places)
        # A run shares one scale, unless groups end inside it.
        if length % chunks.count == 0 and x.shape[-1] % chunks.count == 0:
            shared = tuple(_entries(first // length, scale, zero_point, scales, zero_points) for first in firsts)
            for place, values, entries in zip(places, loaded, shared, strict=True):
                _write_run(function, out, place, values, *entries)
        else:
            for place, values, first in zip(places, loaded, firsts, strict=True):
                own = _entries((first + tp.arange(chunks.count)) // length, scale, zero_point, scales, zero_points)
                _write_run(function, out, place, values, *own)


@tp.func
def _entries(group: Any, scale: Any, zero_point: Any, scales: Any, zero_points: Any) -> tuple[Any, Any]:
    return (
        scale if scales is None else scales.load(group, fill=1).astype(tp.f32),
        zero_point if zero_points is None else zero_points.load(group, fill=0).astype(tp.f32),
    )


@tp.func
def _write_run(function: Any, out: Any, place: Any, values: Any, scale: Any, zero_point: Any) -> None:
    usable = tp.vector([(scale != 0) & tp.isfinite(scale) & tp.isfinite(zero_point)])
    assert usable.all(), "each scale must be finite and not zero, and each zero point finite"
    out.store(*place, value=function(values.astype(tp.f32), scale, zero_point, out.dtype), clip=True)


@tp.kernel(checked=False, aliasing=False)
def quantize_affine_kernel(
    x: tp.Tensor[WideFloat],
    out: tp.Tensor[Byte],
    scale: tp.f32,
    zero_point: tp.f32,
    scales: tp.Tensor[WideFloat] | None = None,
    zero_points: tp.Tensor[WideFloat | Byte | tp.i32] | None = None,
) -> None:
    _map_affine(_affine_codes, x, out, scale, zero_point, scales, zero_points)


@tp.kernel(checked=False, aliasing=False)
def dequantize_affine_kernel(
    codes: tp.Tensor[Byte],
    out: tp.Tensor[WideFloat],
    scale: tp.f32,
    zero_point: tp.f32,
    scales: tp.Tensor[WideFloat] | None = None,
    zero_points: tp.Tensor[WideFloat | Byte | tp.i32] | None = None,
) -> None:
    _map_affine(_affine_values, codes, out, scale, zero_point, scales, zero_points)


def _number_or_array(name: str, value: Any) -> tuple[float, Any]:
    if not getattr(value, "shape", ()):
        return checks.finite(name, value), None
    checks.shape_of(name, value, 1)
    return 1.0, value


def _affine_arguments(scale: Any, zero_point: Any) -> tuple[Any, ...]:
    scale, scales = _number_or_array("scale", scale)
    zero_point, zero_points = _number_or_array("zero_point", zero_point)
    if abs(scale) <= 2.0**-150:
        raise ValueError(f"scale must not be zero in f32, but is {scale}")
    return scale, zero_point, scales, zero_points


@tp.host_function
def quantize_affine(x: Any, scale: Any, zero_point: Any, dtype: tp.DType = tp.u8, *, out: Any = None) -> Any:
    """`x / scale + zero_point`, clamped to u8 or i8 and rounded to even. NaN gives the lowest code.

    `scale` and `zero_point` are numbers, or vectors with an entry for each equal run of x in row-major order.
    """
    checks.one_of("dtype", dtype, (tp.u8, tp.i8))
    arguments = _affine_arguments(scale, zero_point)
    out = checks.result(out, checks.shape_of("x", x), dtype, x)
    quantize_affine_kernel(untransposed(x), out, *arguments)
    return out


@tp.host_function
def dequantize_affine(codes: Any, scale: Any, zero_point: Any, dtype: tp.DType = tp.f32, *, out: Any = None) -> Any:
    """`(codes - zero_point) * scale`, with numbers or vectors as `quantize_affine` takes them."""
    checks.one_of("dtype", dtype, checks.WIDE_FLOATS)
    arguments = _affine_arguments(scale, zero_point)
    out = checks.result(out, checks.shape_of("codes", codes), dtype, codes)
    dequantize_affine_kernel(untransposed(codes), out, *arguments)
    return out


@tp.func
def scaled_codes(values: Any, multiplier: tp.f32, dtype: tp.DType) -> Any:
    return (values.astype(tp.f32) * multiplier).astype(dtype)


@tp.kernel(checked=False, aliasing=False)
def quantize_scaled_kernel(x: tp.Tensor[WideFloat], out: tp.Tensor[Fp8], multiplier: tp.f32) -> None:
    tp.require(out.shape == x.shape, "out must have the shape of x")
    chunks = elementwise_chunks(x, out)
    chunks.map(chunks.dispatch(), lambda values: scaled_codes(values, multiplier, out.dtype), x, out)


@tp.host_function
def quantize_scaled(x: Any, multiplier: float, dtype: tp.DType = tp.e4m3, *, out: Any = None) -> Any:
    """The FP8 codes of `x * multiplier`. Large values and infinities saturate, and NaN stays NaN."""
    checks.one_of("dtype", dtype, checks.FP8)
    out = checks.result(out, checks.shape_of("x", x), dtype, x)
    quantize_scaled_kernel(untransposed(x), out, checks.finite("multiplier", multiplier))
    return out
