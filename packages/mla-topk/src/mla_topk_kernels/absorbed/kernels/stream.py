"""Scoring tiles that stream through a small ring, a few chunks at a time.

The target never needs a tile whole. One warp group both loads and multiplies, and its loads run
all but one of the ring's stages ahead, into the next tile.
"""

from dataclasses import dataclass

import tilelang.language as T

from ..._shared.gathering.loads import CHUNK, GROUP, Buffer, Expr, gather, padded


@dataclass
class Stream:
    kv: Buffer
    ring: Buffer  # [groups·stages, TILE, channels of a step]
    rows: Buffer  # this thread's four rows of the tile
    next_rows: Buffer
    stage: Buffer  # [1]
    stages: int
    wgmma: bool
    group: int = 0  # which of the program's warp groups this is

    @property
    def chunks(self) -> int:
        return int(self.ring.shape[2]) // CHUNK

    @property
    def steps(self) -> int:
        return padded(int(self.kv.shape[1])) // int(self.ring.shape[2])


@T.macro
def _load(x: Stream, stage: Expr, rows: Buffer, step: Expr) -> None:
    gather(x.ring, x.group * x.stages + stage, x.kv, rows, step * x.chunks, x.chunks)
    T.ptx_commit_group()


@T.macro
def start_stream(x: Stream) -> None:
    for step in T.unroll(x.stages - 1):
        _load(x, step, x.rows, step)
    x.stage[0] = 0


@T.macro
def score_tile(x: Stream, scores: Buffer, queries: Buffer, first_head: int = 0) -> None:
    """Score `x.rows` as `[slots, heads]`, and move on to `x.next_rows`."""
    lead, width, heads = x.stages - 1, x.chunks * CHUNK, int(scores.shape[1])
    T.clear(scores)
    for step in T.unroll(x.steps):
        T.ptx_wait_group(lead - 1)
        if x.wgmma:
            T.fence_proxy_async()
        T.sync_threads(1 + x.group, GROUP)
        (T.wgmma_gemm if x.wgmma else T.gemm)(
            x.ring[x.group * x.stages + x.stage[0], :, :],
            queries[first_head : first_head + heads, step * width : (step + 1) * width],
            scores,
            transpose_B=True,
            policy=T.GemmWarpPolicy.FullRow,
        )
        freed = T.if_then_else(x.stage[0] == 0, lead, x.stage[0] - 1)
        if step + lead < x.steps:
            _load(x, freed, x.rows, step + lead)
        else:
            _load(x, freed, x.next_rows, step + lead - x.steps)
        x.stage[0] = T.if_then_else(x.stage[0] == lead, 0, x.stage[0] + 1)
        if x.wgmma:
            T.wait_wgmma(0)
            T.warpgroup_fence_operand(scores, num_regs=heads // 2)
    for i in T.unroll(4):
        x.rows[i] = x.next_rows[i]
