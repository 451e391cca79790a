"""What every kind of device does."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from triplane.codegen.formulas import Formulas
from triplane.codegen.program import Program
from triplane.codegen.targets import Target
from triplane.dsl import ir, types
from triplane.dsl.builder import Builder

if TYPE_CHECKING:
    from triplane.runtime.arrays import Array

Grid = tuple[int, int, int]
Launch = Callable[..., Any]


class Unusable(RuntimeError):
    """A device that is absent or does not work, and why."""


class Repeatable(ABC):
    """A launch that can be made again on other memory and scalars, if their layout is the same."""

    is_repeatable = True
    # Takes each tensor's address or buffer, and each scalar, in the order of the parameters.
    again: Callable[[Sequence[Any]], None]

    @abstractmethod
    def __call__(self) -> Any: ...

    def forget_memory(self) -> None:
        """From now on only `again` is called, so the first call's arrays may be freed."""


class Executable(ABC):
    """One specialisation of a kernel, built for one device."""

    kernel: ir.Kernel
    formulas: Formulas
    written: frozenset[str]
    program: Program | None = None

    def adopt(self, program: Program) -> None:
        self.program, self.kernel, self.formulas, self.written = (
            program,
            program.kernel,
            program.formulas,
            program.written,
        )

    @abstractmethod
    def bind(self, grid: Grid, arguments: Mapping[str, Any]) -> Launch:
        """A launch with these arguments: an Array for each tensor, and a NumPy scalar for each scalar."""


class Device(ABC):
    name: str
    description: str
    target: Target
    processors = 1
    always_checks = False
    is_timed = False  # Whether the time that a launch takes says anything about real hardware.
    shares_host_memory = False

    @abstractmethod
    def build(self, traced: Builder) -> Executable: ...

    @abstractmethod
    def attach(self, memory: NDArray[Any], template: Array) -> Array:
        """`template` on this device. Its address counts from the start of `memory`, which is bytes on the host."""

    def reserve(self, memory: NDArray[Any], template: Array) -> Array:
        """As `attach`, for memory whose contents do not matter."""
        return self.attach(memory, template)

    def download(self, array: Array, start: int, into: NDArray[Any]) -> None:
        """Copies back the bytes that begin `start` after the array's address."""

    def wait(self) -> None:
        """Waits for all launches, and raises a fault that one of them reported."""

    def run_and_wait(self, launch: Launch) -> None:
        """Also raises the launch's fault."""
        launch()
        self.wait()

    def seconds(self, launch: Launch) -> float:
        """Runs one launch alone, and times it."""
        self.wait()
        start = time.perf_counter()
        self.run_and_wait(launch)
        return time.perf_counter() - start

    def is_capturing(self, tensors: Iterable[Array]) -> bool:
        """Whether a launch on these would go into a graph, and not run."""
        return False

    def __repr__(self) -> str:
        return f"<device {self.name}>"


def struct_code(dtype: types.DType) -> str:
    """How `struct` packs a scalar and checks its range, or nothing if it cannot."""
    if dtype.is_float:
        return {types.f16: "e", types.f32: "f", types.f64: "d"}.get(dtype, "")
    code = {8: "b", 16: "h", 32: "i", 64: "q"}[dtype.bits]
    return code if dtype.kind == "int" else code.upper()
