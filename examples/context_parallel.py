"""Context parallelism for DeepSeek Sparse Attention. Copy this function into your model."""

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard

from dsa_indexer_kernels import indexer_kl_loss, indexer_topk
from mla_topk_kernels import attention_target, causal_key_ranges, sparse_mla


def dsa_on_a_slice(
    q: Tensor,
    kv: Tensor,
    index_q: Tensor,
    weights: Tensor,
    index_k: Tensor,
    topk: int,
    mesh: DeviceMesh,
    offsets: Tensor | None = None,
    *,
    dim_v: int = 512,
    sm_scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return this rank's slice of the output, and its queries' share of the indexer's loss.

    Rank r of the one-dimensional `mesh` holds the r-th of equal slices of the tokens, in all five
    tensors. `offsets` are those of all the tokens.
    """
    # Each rank's gradient for the gathered keys is partial, so the backward reduce-scatters it.
    kv, index_k = (
        DTensor.from_local(x, mesh, [Shard(0)]).full_tensor(grad_placements=[Partial()])
        for x in (kv, index_k)
    )
    all_ranges = causal_key_ranges(len(kv), offsets, device=q.device)
    ranges, index = all_ranges.split(len(q))[mesh.get_local_rank()], (index_q, weights, index_k)
    indices, probs = indexer_topk(*index, topk, key_ranges=ranges)
    out, lse = sparse_mla(q, kv, indices, dim_v=dim_v, sm_scale=sm_scale, key_ranges=ranges)
    target = attention_target(q, kv, indices, lse, sm_scale=sm_scale, key_ranges=ranges)
    return out, indexer_kl_loss(*index, indices, target, key_ranges=ranges, probs=probs)
