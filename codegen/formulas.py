"""A kernel's declared grid and requirements, as formulas that a host evaluates and a manifest prints."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

from triplane.dsl import ir, ops
from triplane.dsl.errors import CompileError, Location, UnmetRequirement
from triplane.dsl.ir import Atom, Const, Var

_ARITHMETIC = {
    ops.ADD: ast.Add,
    ops.SUB: ast.Sub,
    ops.MUL: ast.Mult,
    ops.SHL: ast.LShift,
    ops.SHR: ast.RShift,
    ops.FLOORDIV: ast.FloorDiv,
    ops.QUOT: ast.FloorDiv,
    ops.MOD: ast.Mod,
    ops.REM: ast.Mod,
    ops.AND: ast.BitAnd,
    ops.OR: ast.BitOr,
}
_COMPARISONS = {ops.LT: ast.Lt, ops.LE: ast.LtE, ops.GT: ast.Gt, ops.GE: ast.GtE, ops.EQ: ast.Eq, ops.NE: ast.NotEq}
_FUNCTIONS = {"min": min, "max": max, "abs": abs, "inf": float("inf"), "__builtins__": {}}


class Formulas:
    """Each is a Python expression in the kernel's parameters, of which a tensor has `shape` and `strides`."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.name = kernel.name
        self.scalars: set[str] = set()  # The scalar parameters that the formulas read.
        self._leaves: dict[Atom, str] = {}
        for name, parameter in kernel.parameters.items():
            if isinstance(parameter, Var):
                self._leaves[parameter] = name
            else:
                self._leaves |= {size: f"{name}.shape[{axis}]" for axis, size in enumerate(parameter.shape)}
                self._leaves |= {step: f"{name}.strides[{axis}]" for axis, step in enumerate(parameter.strides)}
        self.grid = kernel.grid and [ast.unparse(self._tree(extent, None)) for extent in kernel.grid]
        self.requirements = [(ast.unparse(self._tree(r.condition, r.where)), r.message) for r in kernel.requirements]
        self._tests = [compile(text, "<requirement>", "eval") for text, _ in self.requirements]
        self._grid = self.grid and compile(", ".join(self.grid), "<grid>", "eval")

    def evaluate(self, arguments: Mapping[str, Any]) -> tuple[int, int, int] | None:
        """The declared grid, if the requirements hold."""
        try:
            self._require(arguments)
            return eval(self._grid, _FUNCTIONS, arguments) if self._grid else None
        except ZeroDivisionError:
            raise UnmetRequirement(
                f"{self.name}: with these arguments, its grid or a requirement divides by 0"
            ) from None

    def _require(self, arguments: Mapping[str, Any]) -> None:
        for test, (text, message) in zip(self._tests, self.requirements, strict=True):
            if not eval(test, _FUNCTIONS, arguments):
                shapes = (
                    f"{name} has shape {tuple(x.shape)}" for name, x in arguments.items() if f"{name}.shape" in text
                )
                raise UnmetRequirement("; ".join((f"{self.name}: {message}", *shapes)))

    def _tree(self, atom: Atom, where: Location | None) -> ast.expr:
        if isinstance(atom, Const):
            return ast.Constant(float(atom.value) if atom.dtype.is_float else atom.value)
        if atom in self._leaves:
            if self._leaves[atom].isidentifier():
                self.scalars.add(self._leaves[atom])
            return ast.Name(self._leaves[atom])
        op = atom.definition
        tree = self._operation(op, [self._tree(arg, op.where or where) for arg in op.args]) if op else None
        if tree is None:
            raise CompileError(
                "a grid or requirement is computed on the host, which cannot compute this",
                "use plain arithmetic on shapes and scalar arguments, with names that are assigned once",
                op.where if op else where,
            )
        return tree

    def _operation(self, op: ir.Op, args: list[ast.expr]) -> ast.expr | None:
        kind = op.kind
        if kind is ops.COPY or (kind is ops.CAST and not op.args[0].dtype.is_float):
            return args[0]
        if kind in (ops.AND, ops.OR) and op.args[0].dtype.kind == "bool":
            return ast.BoolOp(ast.And() if kind is ops.AND else ast.Or(), args)
        if (
            kind in (ops.SHR, ops.AND)
            and isinstance(by := op.args[1], Const)
            and (kind is ops.SHR or (by.value + 1).bit_count() == 1)
        ):
            divisor = 1 << by.value if kind is ops.SHR else by.value + 1
            return ast.BinOp(args[0], ast.FloorDiv() if kind is ops.SHR else ast.Mod(), ast.Constant(divisor))
        if kind in _ARITHMETIC and op.args[0].dtype.is_integer:
            return ast.BinOp(args[0], _ARITHMETIC[kind](), args[1])
        if kind in _COMPARISONS:
            return ast.Compare(args[0], [_COMPARISONS[kind]()], [args[1]])
        if kind.name in _FUNCTIONS:
            return ast.Call(ast.Name(kind.name), args, [])
        if kind is ops.NEG or (kind is ops.NOT and op.args[0].dtype.kind == "bool"):
            return ast.UnaryOp(ast.USub() if kind is ops.NEG else ast.Not(), args[0])
        return ast.IfExp(*args) if kind is ops.SELECT else None
