"""Launches on NVIDIA GPUs. CuPy owns memory and streams; `cuda-bindings` adds launch attributes and tensor maps."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triplane.codegen.program import Program, compile_program
from triplane.codegen.targets import cuda_target
from triplane.dsl.builder import Builder
from triplane.runtime import nvrtc
from triplane.runtime.arrays import Array
from triplane.runtime.device import Device, Executable, Grid, Launch, Repeatable, Unusable, struct_code
from triplane.runtime.tensor_maps import TensorMap

OPENED: dict[int, CudaDevice] = {}

_FAULT_SLOTS = 256
_CLEAN_PAGE = bytes(4 * _FAULT_SLOTS)
_is_clean = _CLEAN_PAGE.startswith  # It compares in place, which every launch can afford.
_MAPPED_AND_PORTABLE = 3
_OLDEST = 75
_BEYOND_L2_BYTES = 256 << 20


def ok(outcome: tuple[Any, ...]) -> Any:
    """The value that a call of `cuda-bindings` gave, if it succeeded."""
    if outcome[0]:
        raise RuntimeError(f"the CUDA driver reported {outcome[0].name}")
    return outcome[1] if len(outcome) > 1 else None


@functools.cache
def _libraries() -> tuple[Any, Any]:
    try:
        import cupy
        from cuda.bindings import driver

        cupy.cuda.runtime.getDeviceCount()
        nvrtc.version()
    except ImportError as error:
        raise Unusable(f"{error.name or 'CuPy'} is not installed; it comes with Triplane's `cuda` extra") from None
    except RuntimeError as error:
        raise Unusable(f"no working NVIDIA GPU and driver ({error})") from None
    return cupy, driver


def open_current() -> CudaDevice:
    return open_device(_libraries()[0].cuda.runtime.getDevice())


def open_device(ordinal: int) -> CudaDevice:
    return OPENED.get(ordinal) or OPENED.setdefault(ordinal, CudaDevice(ordinal))


class _Faults:
    """A word of pinned host memory for each kernel that has checks, so that the host sees a fault without waiting."""

    def __init__(self) -> None:
        self.pages: list[Any] = []
        self._programs: list[Program] = []
        self._lock = threading.Lock()

    def slot(self, program: Program) -> int:
        with self._lock:
            return self._new_slot(program)

    def _new_slot(self, program: Program) -> int:
        cupy, driver = _libraries()
        if (slot := len(self._programs) % _FAULT_SLOTS) == 0:
            # A kernel may first be launched while a graph is captured, which forbids allocation by default.
            mode = ok(
                driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            )
            address = cupy.cuda.runtime.hostAlloc(len(_CLEAN_PAGE), _MAPPED_AND_PORTABLE)
            ok(driver.cuThreadExchangeStreamCaptureMode(mode))
            ctypes.memset(address, 0, len(_CLEAN_PAGE))
            self.pages.append((ctypes.c_uint32 * _FAULT_SLOTS).from_address(address))
        self._programs.append(program)
        return ctypes.addressof(self.pages[-1]) + 4 * slot

    def check(self) -> None:
        with self._lock:  # Another thread may have seen it too.
            for number, page in enumerate(self.pages):
                for slot in () if _is_clean(page) else np.flatnonzero(page).tolist():
                    site, page[slot] = page[slot], 0
                    raise self._programs[number * _FAULT_SLOTS + slot].sites[site - 1].exception()


_faults = _Faults()


class CudaDevice(Device):
    name, is_timed = "cuda", True

    def __init__(self, ordinal: int) -> None:
        self.cupy, self.driver = _libraries()
        properties = self.cupy.cuda.runtime.getDeviceProperties(ordinal)
        architecture = 10 * properties["major"] + properties["minor"]
        self.ordinal, self.description = ordinal, f"{properties['name'].decode()} (CUDA device {ordinal})"
        if architecture < _OLDEST:
            raise Unusable(f"{self.description} is sm_{architecture}, and Triplane needs sm_{_OLDEST} or later")
        self.target = cuda_target(architecture, properties["sharedMemPerBlockOptin"])
        self.processors = properties["multiProcessorCount"]
        self._waiting = threading.Lock()
        # The bindings' own call costs a microsecond more, which is much of a launch.
        entry = ok(self.driver.cuGetProcAddress(b"cuLaunchKernelEx", 12000, 0))
        self.launch = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(int(entry))
        entry = ok(self.driver.cuGetProcAddress(b"cuTensorMapReplaceAddress", 12000, 0))
        self._replace_address = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(int(entry))

    def retarget(self, tensor_map: int, address: int) -> None:
        if self._replace_address(tensor_map, address):
            ok((self.driver.CUresult(self.within(lambda: self._replace_address(tensor_map, address))),))

    def within(self, action: Callable[[], Any]) -> Any:
        """Runs `action` with this device current, which also gives a new thread its context."""
        runtime = self.cupy.cuda.runtime
        before = runtime.getDevice()
        runtime.setDevice(self.ordinal)
        try:
            return action()
        finally:
            runtime.setDevice(before)

    def build(self, traced: Builder) -> Executable:
        return _Module(self, compile_program(traced, line_markers=True))

    def attach(self, memory: NDArray[Any], template: Array) -> Array:
        array = self.reserve(memory, template)
        array.memory.set(memory)
        return array

    def reserve(self, memory: NDArray[Any], template: Array) -> Array:
        copy = self.within(lambda: self.cupy.empty(memory.shape, np.uint8))
        return template._replace(address=copy.data.ptr, family="cupy", memory=copy, place=self.ordinal)

    def download(self, array: Array, start: int, into: NDArray[Any]) -> None:
        first = array.address - array.memory.data.ptr + start
        array.memory[first : first + into.size].get(out=into)

    def wait(self) -> None:
        self.within(self.cupy.cuda.runtime.deviceSynchronize)
        _faults.check()

    def run_and_wait(self, launch: Launch) -> None:
        with self._waiting:  # Threads that launch one kernel share its fault word.
            super().run_and_wait(launch)

    def stream_of(self, tensors: Iterable[Array]) -> Callable[[], int]:
        """Reads the current stream: PyTorch's if one of the tensors is, else CuPy's."""
        if any(tensor.family == "torch" for tensor in tensors):
            return functools.partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, self.ordinal)
        return lambda: self.cupy.cuda.get_current_stream(self.ordinal).ptr

    def is_capturing(self, tensors: Iterable[Array]) -> bool:
        return bool(self.within(lambda: self.cupy.cuda.runtime.streamIsCapturing(self.stream_of(tensors)())))

    def seconds(self, launch: Launch) -> float:
        assert isinstance(launch, _Launch)
        runtime, stream = self.cupy.cuda.runtime, launch.stream()

        def between_events() -> float:
            # Filling this empties the L2 cache, and keeps the GPU busy while the host launches.
            filler, start, end = (
                self.cupy.empty(_BEYOND_L2_BYTES, np.uint8),
                runtime.eventCreate(),
                runtime.eventCreate(),
            )
            try:
                self.wait()
                runtime.memsetAsync(filler.data.ptr, 0, _BEYOND_L2_BYTES, stream)
                runtime.eventRecord(start, stream)
                launch()
                runtime.eventRecord(end, stream)
                self.wait()
                return float(runtime.eventElapsedTime(start, end)) / 1e3
            finally:
                runtime.eventDestroy(start)
                runtime.eventDestroy(end)

        return float(self.within(between_events))


class _Module(Executable):
    def __init__(self, device: CudaDevice, program: Program) -> None:
        self.adopt(program)
        self.device, driver = device, device.driver
        binary = nvrtc.cubin_with_lines(program)

        def load() -> None:
            self.function = ok(driver.cuModuleGetFunction(ok(driver.cuModuleLoadData(binary)), program.entry.encode()))
            if program.dynamic_shared_bytes:
                attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                ok(driver.cuFuncSetAttribute(self.function, attribute, program.dynamic_shared_bytes))
            self.fault_address = _faults.slot(program) if program.sites else 0

        device.within(load)

    def bind(self, grid: Grid, arguments: Mapping[str, Any]) -> Launch:
        assert self.program is not None
        return _Launch(self, self.program, grid, arguments)


class _Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("group", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


# CUlaunchAttribute: PROGRAMMATIC_STREAM_SERIALIZATION, set to 1.
_MAY_START_EARLY = ctypes.create_string_buffer(struct.pack("i4xi", 6, 1), 72)


def _starter(module: _Module, program: Program, grid: Grid) -> Callable[[int, int, int], None]:
    """The driver's launch, which still takes the stream, the address of the arguments' pointers, and a zero."""
    device, function, group = module.device, int(module.function), (program.kernel.threads, 1, 1)
    if not program.dependent_launch:  # CuPy's call is the cheapest, but takes no attribute.
        return functools.partial(
            device.cupy.cuda.driver.launchKernel, function, *grid, *group, program.dynamic_shared_bytes
        )
    config = _Config(grid, group, program.dynamic_shared_bytes, 0, ctypes.addressof(_MAY_START_EARLY), 1)
    launch = functools.partial(device.launch, ctypes.addressof(config), function)

    def start(stream: int, pointers: int, extra: int) -> None:
        config.stream = stream
        if failed := launch(pointers, extra):
            ok((device.driver.CUresult(failed),))

    return start


class _Launch(Repeatable):
    """All its arguments are packed, ready for the driver."""

    def __init__(self, module: _Module, program: Program, grid: Grid, arguments: Mapping[str, Any]) -> None:
        device = module.device
        self.stream = device.stream_of(x for x in arguments.values() if isinstance(x, Array))

        # Addresses and scalars come first, eight bytes each, so that one `pack_into` renews them.
        changing = [a for a in program.arguments if a.role in ("pointer", "scalar")]
        ordered = changing + [a for a in program.arguments if a not in changing]
        values = (ctypes.c_int64 * len(ordered))()
        addresses = {argument: ctypes.addressof(values) + 8 * slot for slot, argument in enumerate(ordered)}
        maps: list[tuple[int, TensorMap]] = []  # Each with the slot of its tensor's address.
        for slot, argument in enumerate(ordered):
            given = arguments.get(argument.parameter)
            if argument.tensor_map is not None:
                tensor_map = device.within(
                    functools.partial(TensorMap, device.driver, argument.tensor_map, arguments[argument.parameter])
                )
                maps.append(([a.parameter for a in changing].index(argument.parameter), tensor_map))
                addresses[argument] = tensor_map.address
            elif argument.role == "faults":
                values[slot] = module.fault_address
            elif not isinstance(given, Array):
                ctypes.memmove(addresses[argument], np.asarray(given).tobytes(), np.asarray(given).itemsize)
            elif argument.role == "pointer":
                values[slot] = given.address
            elif argument.role in ("shape", "stride"):
                values[slot] = (given.shape if argument.role == "shape" else given.strides)[argument.axis]
        codes = ["Q" if a.role == "pointer" else struct_code(a.dtype) for a in changing]
        self.is_repeatable = all(codes)
        packing = struct.Struct("=" + "".join(f"{code}{8 - struct.calcsize(code)}x" for code in codes))
        pointers = (ctypes.c_void_p * len(ordered))(*(addresses[argument] for argument in program.arguments))
        pack = functools.partial(packing.pack_into, values, 0)
        self.again = _repeater(device, _starter(module, program, grid), self.stream, pack, maps, pointers)

    def __call__(self) -> None:
        self.again(())


def _repeater(
    device: CudaDevice,
    start: Callable[[int, int, int], None],
    stream: Callable[[], int],
    pack: Callable[..., None],
    maps: list[tuple[int, TensorMap]],
    pointers: ctypes.Array[ctypes.c_void_p],
) -> Callable[[Sequence[Any]], None]:
    """A closure, and a lock without `with`, as each step here is a share of a launch that can be measured."""
    lock, runtime, pages = threading.RLock(), device.cupy.cuda.runtime, _faults.pages
    acquire, release, is_alone = lock.acquire, lock.release, runtime.getDeviceCount() == 1
    address = ctypes.addressof(pointers)  # `again` also names the array itself, which keeps it alive.

    def again(changing: Sequence[Any]) -> None:
        try:
            acquire()  # Inside, so that an interrupt cannot leave it held. An RLock is released by its owner alone.
            if changing:
                pack(*changing)
                for slot, tensor_map in maps:
                    if tensor_map.tensor_address != changing[slot]:
                        device.retarget(tensor_map.address, changing[slot])
                        tensor_map.tensor_address = changing[slot]
            for page in pages:
                if not _is_clean(page):
                    _faults.check()
            if is_alone or runtime.getDevice() == device.ordinal:
                try:
                    return start(stream(), address, 0)
                except RuntimeError:  # A new thread has no context yet. Any other cause will show again.
                    pass
            device.within(functools.partial(start, stream(), ctypes.addressof(pointers), 0))
        finally:
            release()

    return again
