"""For Intel's CPU runtime, which takes the sign of `-(x << n)` as if that could not overflow.

Its optimiser makes that form from plain code such as `(4 - -x % 4) // 3 + 1`. So it must not see a negation.
"""

from __future__ import annotations

from triplane.dsl import ir, ops
from triplane.dsl.ir import Block, Const, Var

_ZERO = "({T})get_global_offset(0)"  # No launch has an offset, which the compiler cannot know.


def _negates(op: ir.Op) -> bool:
    """Even `4 * n - x` does, once only its low bits are used."""
    if op.kind in (ops.MUL, ops.XOR, ops.FLOORDIV, ops.QUOT):
        return any(
            isinstance(arg, Const) and (arg.value < 0 or arg.value + 1 == 1 << arg.dtype.bits) for arg in op.args
        )
    return op.kind in (ops.NEG, ops.NOT) or (op.kind is ops.SUB and not isinstance(op.args[1], Const))


def hide_negations(body: Block) -> None:
    statements = ir.walk_with_functions(body)
    functions = {op.attrs["function"] for op in statements if isinstance(op, ir.Op) and op.kind is ops.INVOKE}
    inner = (block for statement in statements for block in ir.blocks(statement))
    for block in (body, *inner, *(function.body for function in functions)):
        for position, op in reversed(list(enumerate(block))):
            if isinstance(op, ir.Op) and (result := op.result) and result.dtype.is_integer and _negates(op):
                plain, zero = Var(result.dtype, result.count), Var(result.dtype)
                block[position : position + 1] = (
                    ir.Op(op.kind, plain, op.args, op.attrs, op.where),
                    ir.Op(ops.GROUP_ID, zero, (), {"spelling": _ZERO}, op.where),
                    ir.Op(ops.XOR, result, (plain, zero), {}, op.where),
                )
