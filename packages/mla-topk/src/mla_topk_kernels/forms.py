"""Which of MLA's two forms is the faster, from shapes alone.

The per-head form computes on every visible key, so its cost for a token grows with the sequence.
The absorbed form's grows with K, and falls little below 64 heads. The constants are an H100's, for
a forward and a backward.
"""

_ABSORBED_COST = 3.5  # of a chosen key's channel, over that of a visible key's, which half are
_FEWEST_HEADS = 44  # fewer cost the absorbed form about as much, or less if neighbours choose alike
_WIDEST_HEAD = 256
_SLAB_ROWS = 2**21
_MOST_KEYS_EACH = 8  # the per-head form expands every latent, however few the queries
_DECODED_QUERIES, _DECODED_RANK = 128, 512


def faster_form(
    tokens: int,
    keys: int,
    longest: int,
    topk: int | None,
    heads: int,
    dim: int,
    dim_v: int,
    latent_dim: int,
) -> str:
    """Return "absorbed" or "per_head". `dim` and `dim_v` are a head's, and `topk` None is dense."""
    if keys > _MOST_KEYS_EACH * tokens:
        return "absorbed"
    if max(dim, dim_v) > _WIDEST_HEAD or dim % 8 or dim_v % 8:
        return "absorbed"
    if topk is None or topk >= longest:
        return "per_head"
    absorbed = _ABSORBED_COST * topk * max(heads, _FEWEST_HEADS) * latent_dim
    return "per_head" if longest * heads * (dim + dim_v) < absorbed else "absorbed"


def decodes(tokens: int, keys: int, rank: int) -> bool:
    """Whether the absorbed form has so few queries that it splits their keys to fill the card."""
    return tokens <= _DECODED_QUERIES and keys > _MOST_KEYS_EACH * tokens and rank <= _DECODED_RANK


def slab_size(heads: int) -> int:
    """The queries that the absorbed form takes at once.

    Its gradients are over three times the size of a head's. In slabs, 128 heads fit 128k tokens in
    80 GB.
    """
    return max(1, _SLAB_ROWS // heads)
