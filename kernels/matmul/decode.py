"""The product for a few rows of input, where all that counts is to read each weight once, at full speed.

A group takes a few rows of weights, and its planes share out k. The weights go straight to registers.
"""

from dataclasses import dataclass
from typing import Any

import triplane as tp
from triplane.kernels.matmul.few_rows import add_planes, begin, lane_share
from triplane.kernels.matmul.product import Product
from triplane.kernels.scaling import DEFAULT_EPS, divide, group_scale, magnitude_bits

STEP = 128


@dataclass(frozen=True)
class Decode:
    """The weights fill the 16-row side of the matrix unit. Input that has no scales yet is quantized on the way."""

    tokens: int
    rows: int
    planes: int

    @tp.func
    def run(self, product: Product, processors: int) -> None:
        top, left = begin(product, (self.tokens, self.rows), self.planes * tp.PLANE)
        a, w = product.a, product.w
        tp.await_previous()
        mma = tp.Mma(
            self.rows,
            self.tokens,
            STEP,
            w.codes.dtype,
            tp.e4m3 if a.scales is None and w.scales is not None else a.codes.dtype,
        )
        total, stride = mma.zeros(), self.planes * STEP
        rows, tokens = total.position()
        if w.block[0] % 16 == 0:
            rows = tp.arange(len(total)) // (self.tokens // 2) * 16  # Now the compiler sees which scales are the same.

        for k in range(tp.plane_id * STEP, product.depth, stride):
            current = self._weights(w.codes, left, k)
            inputs = tuple(lane_share(a.codes, top + first, k, STEP) for first in range(0, self.tokens, 8))
            if w.scales is None:
                total = mma(mma.a(tp.bitcast(current, mma.a_dtype)), mma.b(tp.vector(inputs)), total)
                continue
            w_scales = w.scale(left + rows, k)
            codes, a_scales = (
                self._quantized(inputs, tokens) if a.scales is None else (tp.vector(inputs), a.scale(top + tokens, k))
            )
            partial = mma(mma.a(tp.bitcast(current, mma.a_dtype)), mma.b(codes), mma.zeros())
            total = total.with_values(tp.fma(partial.values, a_scales * w_scales, total.values))

        tp.release_next()  # Only now, as a follower that waits on the processor takes room from this kernel's groups.
        partials = tp.shared(product.sum_type, (self.planes, self.tokens, self.rows))
        total.store(partials[tp.plane_id].T)
        add_planes(product, partials, top, left)

    @tp.func
    def _weights(self, codes: Any, left: int, k: int) -> Any:
        """The words of the `a` fragment, in which those of rows eight apart alternate."""
        words = tp.vector(
            tp.bitcast(lane_share(codes, left + first, k, STEP), tp.u32) for first in range(0, self.rows, 8)
        )
        word = tp.arange(len(words))
        return words[word // 16 * 16 + word % 2 * 8 + word // 2 % 8]

    @tp.func
    def _quantized(self, inputs: tuple[Any, ...], tokens: Any) -> tuple[Any, Any]:
        """The codes that `quantize_rows` gives, and the scale of each element of the sum."""
        peaks = (tp.bitcast(tp.plane.max(magnitude_bits(values), width=4), tp.f32) for values in inputs)
        scales = tuple(group_scale(peak, tp.e4m3, DEFAULT_EPS) for peak in peaks)
        codes = tp.vector(
            divide(values.astype(tp.f32), scale, moderate=True).astype(tp.e4m3)
            for values, scale in zip(inputs, scales, strict=True)
        )
        by_token = tp.vector(tp.plane.shuffle(scale, (tp.lane % 4 * 2 + odd) * 4) for scale in scales for odd in (0, 1))
        element = tp.arange(len(tokens))
        return codes, by_token[element // 4 % len(scales) * 2 + element % 2]
