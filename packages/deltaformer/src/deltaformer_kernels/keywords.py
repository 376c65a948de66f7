"""The keywords that flash-linear-attention and transformers hand down to an attention layer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ._shared import checks
from ._shared.offsets import prepare_offsets
from .cache import DeltaFormerCache
from .fla_cache import is_flas

_READ = {
    *("cache", "past_key_value", "cu_seqlens", "cu_seq_lens_q"),
    *("position_ids", "position_embeddings"),
}
_RESTATING = {"cu_seq_lens_k", "seq_idx"}  # what the offsets say
_HARMLESS = {
    *("cache_position", "cu_seqlens_cpu", "deterministic", "labels", "layer_idx", "logits_to_keep"),
    *("max_length_k", "max_length_q", "max_seqlen", "num_items_in_batch"),
    *("output_hidden_states", "output_router_logits", "return_dict"),
}
_SCALES = "scale", "scaling", "sm_scale", "softmax_scale"

# These ask for another result, unless they are None or have the value that is given here.
_ONLY_VALUE: dict[str, Any] = {
    **dict.fromkeys(["causal", "is_causal"], True),
    **dict.fromkeys(["attention_chunk", "attention_dropout", "dropout", "dropout_p", "softcap"], 0),
    "window_size": (-1, -1),
}
_ONLY_NONE = {
    *("sliding_window", "attention_chunk_size", "attn_mask", "head_mask", "layer_head_mask"),
    *("key_padding_mask", "block_mask", "mask_mod", "block_sparse_tensors", "block_indices"),
    *("block_sequence_ids", "indices", "alibi", "alibi_slopes", "position_bias", "attn_bias"),
    *("score_mod", "s_aux", "sinks", "sink_bias", "learnable_sink", "attn_logit_softcapping"),
    *("encoder_hidden_states", "encoder_attention_mask", "key_value_states", "x_kv", "qv"),
    *("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "cp_context", *_RESTATING),
    *("initial_state", "layer_past", "inference_params", "block_table", "page_table"),
    *("cache_seqlens", "cache_batch_idx", "cache_leftpad", "read_index", "write_index"),
    *("rotary_cos", "rotary_sin", "q_descale", "k_descale", "v_descale"),
}


def _either(keywords: Mapping[str, Any], *names: str) -> tuple[str, Any]:
    """The name and value of an argument that goes by several names."""
    given = [name for name in names if keywords.get(name) is not None] or names[:1]
    if any(keywords[name] is not keywords[given[0]] for name in given[1:]):
        raise ValueError(f"give {' or '.join(given)}, not both")
    return given[0], keywords.get(given[0])


def check_others(keywords: Mapping[str, Any], scale: float) -> None:
    """Refuse a keyword that asks for another result, and warn of one that is not known."""
    packed = any(keywords.get(name) is not None for name in ("cu_seqlens", "cu_seq_lens_q"))
    for name, value in keywords.items():
        if value is None or name in _READ or name in _HARMLESS or (packed and name in _RESTATING):
            continue
        if name in _ONLY_NONE:
            raise ValueError(f"DeltaFormerAttention does not support {name}, so it must be None")
        only = scale if name in _SCALES else _ONLY_VALUE.get(name)
        if only is None:
            checks.warn(f"DeltaFormerAttention ignores {name}")
        elif (tuple(value) if isinstance(value, list) else value) != only:
            raise ValueError(f"{name} must be {only} or None, got {value}")


def rope_of(keywords: Mapping[str, Any], tokens: int, dim: int) -> tuple[Tensor, Tensor] | None:
    """transformers' cos and sin `[B or 1,T,D]`, if they are given, as `[B or 1,T,1,D/2]`."""
    if (tables := keywords.get("position_embeddings")) is None:
        return None
    for table in tables:
        checks.check_shape("position_embeddings", table, "B T D", T=tokens, D=dim)
    cos, sin = (table[:, :, None, : dim // 2] for table in tables)
    return cos, sin


def cache_of(keywords: Mapping[str, Any]) -> Any:
    name, cache = _either(keywords, "past_key_values", "past_key_value", "cache")
    if cache is not None and not (isinstance(cache, DeltaFormerCache) or is_flas(cache)):
        raise TypeError(f"{name} must be a DeltaFormerCache or fla's Cache, got {type(cache)}")
    return cache


def offsets_of(
    keywords: Mapping[str, Any], x: Tensor, mask: Tensor | None, cached: bool
) -> Tensor | None:
    """The offsets of sequences that are packed in x `[B,T,...]`, if there are any."""
    offsets: Any = keywords.get("cu_seqlens")
    theirs = keywords.get("cu_seq_lens_q")
    of_queries, of_keys = offsets if theirs is None else theirs, keywords.get("cu_seq_lens_k")
    if not (of_keys is None or of_keys is of_queries or cached):
        checks.check_shape("cu_seq_lens_k", of_keys, "N", N=len(of_queries))
        same = of_keys == of_queries.to(of_keys.device)
        checks.check_values(same, "cu_seq_lens_k must equal the queries' offsets", of_keys)
    if theirs is None:
        return offsets
    batch, tokens = x.shape[:2]
    theirs = prepare_offsets(theirs, batch * tokens, x.device, "cu_seq_lens_q")
    if offsets is not None:
        checks.check_shape("cu_seqlens", offsets, "N+1", **{"N+1": len(theirs)})
        same = prepare_offsets(offsets, tokens, x.device, "cu_seqlens") == theirs
        checks.check_values(same, "cu_seq_lens_q must equal cu_seqlens", theirs)
        return offsets
    if batch > 1 or (len(theirs) == 2 and (cached or mask is not None)):
        # The offsets only mark where each row of the batch starts.
        checks.check_shape("cu_seq_lens_q, for a batch,", theirs, "N", N=batch + 1)
        lengths = theirs.diff()
        kept = tokens if mask is None else (mask != 0).sum(1)
        message = "cu_seq_lens_q must give each row of a batch one sequence"
        checks.check_values((lengths == tokens) | (lengths == kept), message, theirs)
        return None
    return theirs


def check_positions(position_ids: Tensor, positions: Tensor, keep: Tensor | None) -> None:
    """Require ids that rise within each sequence as the layer's own `positions` do.

    RoPE depends on differences alone, so where they start changes nothing.
    """
    checks.check_shape("position_ids", torch.atleast_2d(position_ids), "B T", T=positions.shape[1])
    follows = positions.diff() == 1
    if keep is not None:
        follows = follows & keep[:, 1:] & keep[:, :-1]
    message = "position_ids must rise by 1 within a sequence: pack sequences with cu_seqlens"
    steps = position_ids.diff().to(positions.device)
    checks.check_values(~follows | (steps == 1), message, position_ids)
