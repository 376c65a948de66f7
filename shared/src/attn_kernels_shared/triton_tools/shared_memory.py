"""Shared memory for a kernel's own PTX. Triton does not tell the addresses of its buffers."""

import triton
import triton.language as tl


@triton.constexpr_function
def _declaration(size: int) -> str:
    return f"{{ .shared .align 1024 .b8 reserved[{size}]; mov.u32 $0, reserved; }}"


@triton.jit
def reserve(BYTES: tl.constexpr) -> tl.tensor:
    """Return the address of static shared memory, of which a kernel may have 48 KiB in all."""
    return tl.inline_asm_elementwise(_declaration(BYTES), "=r", [], tl.int32, False, 1)
