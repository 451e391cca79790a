"""Cases on CUDA: each contender is a graph replayed over enough input sets that none is still in L2."""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch

from benchmarks.harness import OURS, ROUNDS, Case, Contender, Timer, WrongResult, as_tuple

BEYOND_L2_BYTES = 200_000_000
LEAST_CALLS = 4  # in a graph, so that the replay's own start is a small share

Inputs: TypeAlias = tuple[torch.Tensor, ...]
Call: TypeAlias = Callable[..., Any]
"""Takes one set of inputs, and allocates and returns its results."""


@dataclass(frozen=True)
class Method:
    """One configuration of one contender."""

    call: Call
    arrange: Callable[..., Inputs] | None = None  # puts the inputs in its own layout, outside the timing

    def inputs_from(self, inputs: Inputs) -> Inputs:
        return self.arrange(*inputs) if self.arrange else inputs


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(torch.uint8)


def check(result: Any, expected: Any, tolerance: float) -> None:
    for actual, wanted in zip(as_tuple(result), as_tuple(expected), strict=True):
        if actual.shape != wanted.shape:
            raise WrongResult(f"shape {tuple(actual.shape)} for {tuple(wanted.shape)}")
        if not tolerance:
            if not torch.equal(as_bytes(actual), as_bytes(wanted)):
                raise WrongResult("the bytes differ from the reference's")
        elif not (error := float((actual.double() - wanted).norm() / wanted.norm())) <= tolerance:
            raise WrongResult(f"relative error {error:.1e}")


def graph_timer(call: Call, sets: Sequence[Inputs], check_first: Callable[[Any], None]) -> Timer:
    call(*sets[0])  # compiles, which cannot happen in a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Results are kept so that each has its own memory; a reused buffer would never leave L2.
        results = [call(*sets[index % len(sets)]) for index in range(max(len(sets), LEAST_CALLS))]
    for tensor in as_tuple(results[0]):
        tensor.view(torch.uint8).fill_(0xFF)  # NaN in every float type, to show what the replay leaves unwritten
    graph.replay()
    check_first(results[0])

    def timer() -> float:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(ROUNDS + 1)]
        for mark in marks:  # the first replay is not timed, and lets the host get ahead
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
        milliseconds: float = statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(marks))
        return milliseconds / 1e3 / max(len(sets), len(results))  # naming `sets` keeps the graph's inputs alive

    return timer


@dataclass(frozen=True, kw_only=True)
class CudaCase(Case):
    make_inputs: Callable[[], Inputs]
    reference: Call
    tolerance: float = 0.0  # relative L2 error; 0 asks for the reference's bytes
    ours: Call
    peers: Mapping[str, Sequence[Method]]

    def contenders(self) -> Mapping[str, Sequence[Contender]]:
        first = self.make_inputs()
        count = math.ceil(BEYOND_L2_BYTES / sum(tensor.nbytes for tensor in first))
        # L2 goes by address, so copies of one random set serve as well as many sets, and share one reference.
        sets = [first, *(tuple(tensor.clone() for tensor in first) for _ in range(count - 1))]
        return self.contenders_on(sets, partial(check, expected=self.reference(*first), tolerance=self.tolerance))

    def contenders_on(self, sets: Sequence[Inputs], check_first: Callable[[Any], None]) -> dict[str, list[Contender]]:
        def contender(method: Method) -> Timer:
            return graph_timer(method.call, [method.inputs_from(inputs) for inputs in sets], check_first)

        methods = {**self.peers, OURS: [Method(self.ours)]}
        return {name: [partial(contender, method) for method in choices] for name, choices in methods.items()}
