"""Waiting for a warp group's own products.

From Triton 3.9 on, `warpgroup_mma_wait` makes all of a program's warps meet. Its two warp groups
then take their exponentials at the same time, while the tensor cores idle. The loops have barriers
of their own wherever shared memory is reused, so they wait in PTX.
"""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _wait_code(pending: int) -> str:
    return f"wgmma.wait_group.sync.aligned {pending}; mov.u32 $0, 0;"


@tl.core.builtin
def _as_tile(x: Any, _semantic: Any = None) -> tl.tensor:
    """Gluon has no public way to read a running product but its own wait."""
    return tl.tensor(x.handle, getattr(x.type, "tensor_type", x.type))


@gluon.jit
def _from_here_on(x: tl.tensor) -> tl.tensor:
    """The same tile, which the compiler cannot read before this point, if it is a result."""
    x = _as_tile(x)
    if x.dtype == tl.float32:
        x = gl.inline_asm_elementwise("", "=r,0", [x], tl.float32, False, 1)
    return x


@gluon.jit
def await_products(PENDING: tl.constexpr, tiles: tl.tuple) -> tl.tuple:
    """Wait for all but the last `PENDING` products. Return their results and operands, `tiles`."""
    gl.inline_asm_elementwise(_wait_code(PENDING), "=r", [], tl.int32, False, 1)
    ready = [_from_here_on(x) for x in tiles]
    return ready[0] if len(tiles) == 1 else ready
