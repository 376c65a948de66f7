"""Adding a tile to the sums by the copy engine, for a loop with few products to hide it under.

Each warp stores its patches in shared memory, and has them added from there while it goes on. No
warp waits for another. Gluon 3.6 has no such add, so it is in PTX.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...tile_ops.sums import by_patch


@gluon.jit
def wait() -> None:
    """Wait until the warp's earlier adds have read their buffer. Call it before `add` and exit."""
    code: tl.constexpr = "cp.async.bulk.wait_group.read 0; bar.warp.sync -1; mov.u32 $0, 0;"
    gl.inline_asm_elementwise(code, "=r", [], tl.int32, False, 1)


@gluon.jit
def add(ptr: tl.tensor, tile: tl.tensor, buffer: tl.tensor, TILING: tl.constexpr) -> None:
    """`add_to_sums`, through the shared memory at the address `buffer`."""
    flat = by_patch(tile, TILING)
    gl.inline_asm_elementwise(
        "st.shared.v4.f32 [$4], {$8, $9, $10, $11};",
        "=r,=r,=r,=r,r,r,r,r,f,f,f,f",
        [buffer + 4 * gl.arange(0, tile.numel, flat.type.layout), flat],
        dtype=tl.int32,
        is_pure=False,
        pack=4,
    )
    down: tl.constexpr = tile.shape[0] // 16
    each: tl.constexpr = tile.numel // TILING.warps
    warp = gl.arange(0, 32 * TILING.warps, gl.BlockedLayout([1], [32], [TILING.warps], [0])) // 32
    first = warp % down * (16 * tile.shape[1]) + warp // down * each
    gl.inline_asm_elementwise(
        "{ .reg .pred one; fence.proxy.async.shared::cta; bar.warp.sync -1; elect.sync _|one, -1;"
        "@one cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$1], [$2], $3;"
        "cp.async.bulk.commit_group; }",
        "=r,l,r,r",
        [ptr + first, buffer + 4 * first, gl.full_like(first, 4 * each)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
