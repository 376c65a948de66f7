"""The keywords that flash-linear-attention and transformers hand down to an attention layer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ._shared import checks
from ._shared.offsets import prepare_offsets
from .cache import DeltaFormerCache

_READ = {"cache", "past_key_value", "cu_seqlens", "cu_seq_lens_q", "position_ids"}
_RESTATING = {"cu_seq_lens_k", "seq_idx"}  # what the offsets say
_HARMLESS = {
    *("cache_position", "cu_seqlens_cpu", "labels", "layer_idx", "logits_to_keep"),
    *("max_length_k", "max_length_q", "max_seqlen", "num_items_in_batch"),
    *("output_hidden_states", "output_router_logits", "return_dict"),
}
_ONLY_VALUE = {"is_causal": True, "causal": True, "dropout": 0, "softcap": 0}


def _either(keywords: Mapping[str, Any], *names: str) -> tuple[str, Any]:
    """The name and value of an argument that goes by several names."""
    given = [name for name in names if keywords.get(name) is not None] or names[:1]
    if any(keywords[name] is not keywords[given[0]] for name in given[1:]):
        raise ValueError(f"give {' or '.join(given)}, not both")
    return given[0], keywords.get(given[0])


def check_others(keywords: Mapping[str, Any]) -> None:
    """Refuse a keyword that asks for another result, and warn of one that is not known."""
    packed = any(keywords.get(name) is not None for name in ("cu_seqlens", "cu_seq_lens_q"))
    for name, value in keywords.items():
        if value is None or name in _READ or name in _HARMLESS or (packed and name in _RESTATING):
            continue
        if name not in _ONLY_VALUE:
            checks.warn(f"DeltaFormerAttention ignores {name}")
        elif value != _ONLY_VALUE[name]:
            raise ValueError(f"{name} must be {_ONLY_VALUE[name]} or None, got {value}")


def cache_of(keywords: Mapping[str, Any]) -> DeltaFormerCache | None:
    name, cache = _either(keywords, "past_key_values", "past_key_value", "cache")
    if cache is not None and not isinstance(cache, DeltaFormerCache):
        raise TypeError(f"{name} must be a DeltaFormerCache, got {type(cache)}")
    return cache


def offsets_of(
    keywords: Mapping[str, Any], x: Tensor, mask: Tensor | None, cached: bool
) -> Tensor | None:
    """The offsets of sequences that are packed in x `[B,T,...]`, if there are any."""
    offsets, theirs = keywords.get("cu_seqlens"), keywords.get("cu_seq_lens_q")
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
