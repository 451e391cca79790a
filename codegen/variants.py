"""Reads a variants file: which kernels to emit, specialised how, and for which targets."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import itertools
import sys
import traceback
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from types import ModuleType
from typing import Any

import lark

from triplane.codegen import targets
from triplane.codegen.names import identifier, is_reserved_for_entries
from triplane.codegen.targets import Target
from triplane.dsl import types
from triplane.dsl.frontend.trace import Specialisation
from triplane.dsl.intrinsics.launch import three_axes
from triplane.dsl.signature import NATIVE_IMAGE, Definition, Parameter, TensorSpec

MAX_ALTERNATIVES = 1024
MAX_RANK = 8

Option = tuple[Any, tuple[str, ...]]  # A value, and the words that choosing it adds to the variant's name.

_CONSTANTS: dict[str, Any] = {"True": True, "False": False, "None": None, "index": types.index, "image": NATIVE_IMAGE}
_CONSTANTS |= {dtype.name: dtype for dtype in types.ELEMENTS}
_IMAGE_IN_A_BUFFER = TensorSpec(types.f16, 4, 3, 8, even_rows=True)
_TERMINALS = {"NAME": "a name", "MODULE": "a module", "NUMBER": "a number", "STRING": "a string"}
_TERMINALS |= {"_FROM": "'from'", "_FOR": "'for'", "$END": "the end of the file"}


class VariantsError(ValueError):
    """A mistake in a variants file, with its line and column."""


@dataclass(frozen=True)
class Variant:
    entry: str
    definition: Definition
    specialisation: Specialisation
    target: Target
    place: str


@functools.cache
def _parser() -> lark.Lark:
    def normalised(name: lark.Token) -> lark.Token:
        return name.update(value=unicodedata.normalize("NFKC", name))  # As Python does to its names.

    options: dict[str, Any] = {"propagate_positions": True, "maybe_placeholders": False}
    return lark.Lark.open("variants.lark", __file__, parser="lalr", lexer_callbacks={"NAME": normalised}, **options)


def read_variants(path: Path) -> list[Variant]:
    try:
        tree = _parser().parse(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        lines = error.object[: error.start].decode().split("\n")
        raise VariantsError(f"{path}:{len(lines)}:{len(lines[-1]) + 1}: this is not UTF-8; save it as UTF-8") from None
    except lark.UnexpectedCharacters as error:
        raise VariantsError(f"{path}:{error.line}:{error.column}: unexpected {error.char!r}") from None
    except lark.UnexpectedToken as error:
        wanted = sorted(
            _TERMINALS.get(name) or repr(_parser().get_terminal(name).pattern.value) for name in error.accepts
        )
        found = repr(str(error.token)) if error.token else _TERMINALS["$END"]
        raise VariantsError(
            f"{path}:{error.line}:{error.column}: expected {' or '.join(wanted)}, not {found}"
        ) from None
    return _Reader(path).read(tree)


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._module: ModuleType | None = None

    def _place(self, node: Any) -> str:
        at = node if isinstance(node, lark.Token) else node.meta
        return f"{self._path}:{at.line}:{at.column}"

    @contextmanager
    def _at(self, node: Any) -> Iterator[None]:
        try:
            yield
        except VariantsError:
            raise
        except Exception as error:  # The user's code may raise anything.
            raise VariantsError(f"{self._place(node)}: {error}") from error

    def read(self, tree: Any) -> list[Variant]:
        variants: dict[tuple[str, str], Variant] = {}
        for statement in tree.children:
            with self._at(statement):
                if statement.data == "source":
                    self._module = self._imported(statement.children[0])
                    continue
                for variant in self._variants(statement):
                    if variants.setdefault((variant.entry.lower(), variant.target.language), variant) is not variant:
                        raise ValueError(f"two variants are called {variant.entry}")
        if not variants:  # Or a file that was cut off would have every source removed as stale.
            raise VariantsError(f"{self._path}:1:1: this file names no variant")
        return list(variants.values())

    def _imported(self, source: lark.Token) -> ModuleType:
        """A module by name, or a file by its path from the variants file. Either may import its neighbours."""
        file = self._path.parent / (source[1:-1] if source.type == "STRING" else "_")
        sys.path.insert(0, str(file.parent))
        try:
            if source.type != "STRING":
                return importlib.import_module(source)
            spec = importlib.util.spec_from_file_location(f"triplane_variants_{file.stem}", file)
            if spec is None or spec.loader is None:
                raise ImportError(f"{file} is not a Python file")
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            inside = "".join(traceback.format_list([frame for frame in frames if frame.name == "<module>"][-1:]))
            cause = "".join(traceback.format_exception_only(error))
            raise VariantsError(f"{self._place(source)}: cannot import {source}\n{inside}{cause}".rstrip()) from error
        finally:
            sys.path.remove(str(file.parent))

    def _member(self, name: lark.Token) -> Any:
        with self._at(name):
            if self._module is None:
                raise ValueError(f"{name} is unknown, as no `from` line comes before it")
            if not hasattr(self._module, name):
                raise ValueError(f"{name} is not a type, and the module of the last `from` line has no such name")
            return getattr(self._module, name)

    def _variants(self, node: Any) -> Iterator[Variant]:
        name, kernel, arguments, options, *target_names = node.children
        definition = getattr(self._member(kernel), "definition", None)
        if not isinstance(definition, Definition):
            raise VariantsError(f"{self._place(kernel)}: {kernel} is not a @tp.kernel")
        known = [parameter.name for parameter in definition.parameters]
        choices = self._product([self._keywords(arguments, known), self._keywords(options, ["threads", "index_bits"])])
        for ((given, launch), words), target_name in itertools.product(choices, target_names):
            with self._at(target_name):
                target = targets.named(str(target_name))
            specs = []
            for parameter in definition.parameters:
                with self._at(next((a for a in arguments.children if a.children[0] == parameter.name), kernel)):
                    specs.append(_spec(parameter, given, target))
            threads, bits = launch.get("threads"), launch.get("index_bits", 32)
            with self._at(options):
                group = None if threads is None else three_axes(threads)
                if bits not in (32, 64) or not all(type(n) is int and n > 0 for n in (bits, *(group or ()))):
                    raise ValueError("threads must be positive integers, and index_bits 32 or 64")
            entry = identifier("_".join((name, *words, *[target.name] * (target.name != target.language))))
            if is_reserved_for_entries(entry):
                raise VariantsError(f"{self._place(name)}: CUDA, Metal or OpenCL keeps the name {entry} for itself")
            yield Variant(entry, definition, Specialisation(tuple(specs), group, bits), target, self._place(node))

    def _product(self, parts: list[list[Option]]) -> list[Option]:
        if prod(map(len, parts)) > MAX_ALTERNATIVES:
            raise ValueError(f"this has more than {MAX_ALTERNATIVES} combinations of alternatives")
        return [(tuple(x for x, _ in row), sum((words for _, words in row), ())) for row in itertools.product(*parts)]

    def _keywords(self, node: Any, known: list[str] | None = None) -> list[Option]:
        names: list[str] = []
        for name, _ in (argument.children for argument in node.children):
            if name in names or (known is not None and name not in known):
                problem = "is given twice" if name in names else f"is not one of {', '.join(known or ())}"
                raise VariantsError(f"{self._place(name)}: {name} {problem}")
            names.append(str(name))
        options = self._product(
            [self._options(argument.children[1], argument.children[0]) for argument in node.children]
        )
        return [(dict(zip(names, values, strict=True)), words) for values, words in options]

    def _options(self, node: Any, parameter: str) -> list[Option]:
        first, *rest = node.children
        with self._at(node):
            if node.data == "choice":
                return [
                    (value, words or _words(value, child, parameter))
                    for child in node.children
                    for value, words in self._options(child, parameter)
                ]
            if node.data == "tuple":
                return self._product([self._options(child, parameter) for child in node.children])
            if node.data == "tensor":
                return [(_tensor(dtype, *rest), words) for dtype, words in self._options(first, parameter)]
            if node.data == "call":
                return [(self._member(first)(**keywords), words) for keywords, words in self._keywords(rest[0])]
            if node.data == "name":
                return [(_CONSTANTS[first] if first in _CONSTANTS else self._member(first), ())]
            if first.type == "STRING":
                return [(first[1:-1], ())]
            return [(int(first) if first.lstrip("-").isdigit() else float(first), ())]


def _words(value: Any, node: Any, parameter: str) -> tuple[str, ...]:
    """What an alternative adds to a name. It comes from the file's text, as an object's own may hold an address."""
    if value is None or isinstance(value, bool):
        return (parameter,) if value else (f"no_{parameter}",) if value is None else ()
    if isinstance(value, TensorSpec) and value != NATIVE_IMAGE:
        return (value.dtype.name,)
    tokens = node.scan_values(lambda child: isinstance(child, lark.Token))
    return (("x" if node.data == "tuple" else "_").join(token.strip("'\"") for token in tokens).replace("-", "minus"),)


def _tensor(dtype: Any, rank_token: lark.Token, *layouts: Any) -> TensorSpec:
    if dtype not in types.ELEMENTS:
        raise ValueError(f"{dtype!r} is not an element type")
    if not rank_token.isdigit() or (rank := int(rank_token)) > MAX_RANK:
        raise ValueError(f"a tensor's rank is from 0 to {MAX_RANK}, not {rank_token}")
    layout = {name + "=" * len(number): "".join(number) for name, *number in (node.children for node in layouts)}
    if unknown := layout.keys() - {"align=", "unit=", "ragged", "strided"}:
        raise ValueError(f"{min(unknown)} is not one of align=, unit=, ragged and strided")
    is_strided = "strided" in layout or rank == 0
    if len(layout) < len(layouts) or (is_strided and layout.keys() - {"strided"}):
        raise ValueError("give each layout word once, and no other beside strided or for rank 0")
    if is_strided:
        return TensorSpec(dtype, rank, None, dtype.itemsize, even_rows=False)
    alignment, unit = layout.get("align=", "16"), layout.get("unit=", str(rank - 1))
    if alignment not in ("1", "2", "4", "8", "16") or int(alignment) < dtype.itemsize:
        raise ValueError(f"align= is a power of two from {dtype.itemsize} to 16, not {alignment}")
    if unit not in map(str, range(rank)):
        raise ValueError(f"unit= is an axis from 0 to {rank - 1}, not {unit}")
    return TensorSpec(dtype, rank, int(unit), int(alignment), int(unit) == rank - 1 and "ragged" not in layout)


def _spec(parameter: Parameter, given: dict[str, Any], target: Target) -> Any:
    if parameter.name not in given:
        if parameter.role == "scalar" and len(parameter.dtypes) == 1:
            return parameter.dtypes[0]
        if parameter.default is Parameter.default or (parameter.role != "comptime" and parameter.default is not None):
            raise ValueError(f"'{parameter.name}' needs a value")
    value = given.get(parameter.name, parameter.default)
    if parameter.role == "comptime" or (value is None and parameter.optional):
        return value
    if parameter.is_image != (value == NATIVE_IMAGE):
        raise TypeError(f"'{parameter.name}' is {'an image, so give `image`' if parameter.is_image else 'no image'}")
    if parameter.is_image:
        return NATIVE_IMAGE if target.max_image else _IMAGE_IN_A_BUFFER
    if not isinstance(value, TensorSpec if parameter.role == "tensor" else types.DType):
        wanted = "type and rank, as in f32[2]" if parameter.role == "tensor" else "type"
        raise TypeError(f"'{parameter.name}' is a {parameter.role}, so give its {wanted}")
    parameter.check_type(value.dtype if isinstance(value, TensorSpec) else value)
    return value
