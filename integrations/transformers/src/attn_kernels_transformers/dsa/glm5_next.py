"""`glm5_next`: latent attention, with an indexer whose keys are gated means of runs of tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.glm5_next.modeling_glm5_next import prepare_compression_groups

from ..decoder import Step
from .latent import attention_forward
from .selection import Index, head_weights, in_runs, pooled_index


def indexer_forward(
    indexer: Any, x: Tensor, q_latent: Tensor, step: Step, cache: Any, call: dict[str, Any]
) -> Index:
    pool, counts, layer_idx = indexer.index_kpool, call["attention_mask"], indexer.layer_idx
    q = indexer.wq_b(q_latent).unflatten(2, (indexer.n_heads, indexer.head_dim))
    gates = F.linear(x, indexer.index_kpool_compress_gate)
    states = torch.cat([indexer.k_norm(indexer.wk(x)), gates], -1)
    runs, tail = in_runs(
        states, pool, prepare_compression_groups, counts, step.layout, cache, layer_idx
    )
    keys, gates = runs.chunk(2, -1)
    shares = (gates.float() + indexer.index_kpool_compress_ape.float()).softmax(2)
    k = (shares.to(keys.dtype) * keys).sum(2)
    if cache is not None:
        k = cache.update_compressed_states(
            k, layer_idx, counts, x.shape[1], pool, tail=tail, groups=runs
        )
    weights, topk = head_weights(indexer.weights_proj, x), indexer.index_topk // pool
    return pooled_index(q, weights, k, topk, pool, step.layout, counts)


def covered(config: Any) -> int:
    return int(config.index_topk) if config.index_kpool_always_select_tail else 0


FORWARDS = {"Attention": attention_forward, "Indexer": indexer_forward}
