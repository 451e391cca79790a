"""Copies operands that NVIDIA's asynchronous copies cannot read. That costs far less than a product without them."""

from typing import Any

import triplane as tp
from triplane.kernels.dense import dense_copy_kernel, plan_dense_copy
from triplane.kernels.matmul.choice import DECODE_ROWS, Task, is_aligned
from triplane.kernels.matmul.hopper import STEP

Copies = list[tuple[Any, ...]]


def plan_copies(task: Task, strategy: str, a: Any, w: Any) -> tuple[Task, Any, Any, Copies]:
    """The task and its operands once `dense_copy_kernel` has made the copies, where they pay."""
    # Only Hopper's engine takes rows that end inside 16 bytes.
    can_copy = task.target.hopper or (task.target.ptx >= 80 and task.k % 16 == 0)
    pays = can_copy and not task.operands_aligned and task.m > DECODE_ROWS and task.scale_step % STEP == 0
    if strategy != "auto" or not pays or not task.k or a.shape[1] != w.shape[1]:
        return task, a, w, []
    (a, a_copy), (w, w_copy) = ((x, None) if is_aligned(tp.layout_of(x)) else plan_dense_copy(x) for x in (a, w))
    return task._replace(operands_aligned=True), a, w, [copy for copy in (a_copy, w_copy) if copy]


def realigned(task: Task, strategy: str, a: Any, w: Any) -> tuple[Task, Any, Any]:
    task, a, w, copies = plan_copies(task, strategy, a, w)
    for copy in copies:
        dense_copy_kernel(*copy)
    return task, a, w
