"""The arguments that a compiled kernel takes, in order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from triplane.dsl import ir, ops, types
from triplane.dsl.ir import Var
from triplane.dsl.tile_ops import TENSOR_MAP
from triplane.dsl.types import DType

Role = Literal["pointer", "image", "start", "shape", "stride", "scalar", "tensor_map", "faults"]


@dataclass(eq=False)
class Argument:
    """`parameter` names the kernel's parameter that it comes from, and `holder` is what stands for it in the IR."""

    role: Role
    parameter: str
    dtype: DType
    holder: Any = None
    axis: int = 0
    name: str = ""
    tensor_map: ir.TensorMap | None = None


def written_parameters(kernel: ir.Kernel) -> frozenset[str]:
    writes = (op for op in ir.walk_ops(kernel.body) if op.kind.effect is ops.Effect.WRITES and "buffer" in op.attrs)
    return frozenset(op.buffer.name for op in writes if op.buffer.space == "global")


def arguments(kernel: ir.Kernel, *, separate_starts: bool) -> list[Argument]:
    """Every tensor and scalar has a place, but only the extents and strides that the code reads do.

    `separate_starts` is for a host that cannot point into a buffer, and passes each tensor's first element apart.
    """
    statements = list(ir.walk(kernel.body))
    used = {operand for statement in statements for operand in ir.operands(statement) if isinstance(operand, Var)}
    index = types.i32 if kernel.index_bits == 32 else types.i64
    listed = []
    for name, parameter in kernel.parameters.items():
        if isinstance(parameter, Var):
            passed = {types.index: index, types.boolean: types.u8}.get(parameter.dtype, parameter.dtype)
            listed.append(Argument("scalar", name, passed, parameter))
            continue
        if parameter.image is not None:
            listed.append(Argument("image", name, parameter.image.dtype, parameter.image))
        else:
            listed.append(Argument("pointer", name, parameter.buffer.dtype, parameter.buffer))
        if separate_starts and parameter.image is None:
            listed.append(Argument("start", name, types.i64, Var(types.i64, name=f"{name}_start")))
        listed += [Argument("shape", name, index, x, axis) for axis, x in enumerate(parameter.shape) if x in used]
        listed += [Argument("stride", name, index, x, axis) for axis, x in enumerate(parameter.strides) if x in used]
    for tensor_map in kernel.tensor_maps.values():
        listed.append(
            Argument("tensor_map", tensor_map.parameter, TENSOR_MAP, tensor_map.handle, tensor_map=tensor_map)
        )
    if any(isinstance(statement, ir.Op) and statement.kind is ops.CHECK for statement in statements):
        listed.append(Argument("faults", "", types.u32, name="faults"))
    return listed
