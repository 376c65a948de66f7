"""The public functions: they check their arguments, then call the operators of `library`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import library, maths
from ._shared import checks
from ._shared.checks import precise_dtype
from ._shared.offsets import prepare_cu_seqlens
from ._shared.runtime.dispatch import send
from ._shared.runtime.sharding import over_heads
from ._shared.scoring import pack_parameters
from .attending import Call, attend, attend_and_append
from .cache import QKSparseCache


def _as_buckets(name: str, ids: Tensor, is_sorted: bool) -> Tensor:
    """On a GPU the sort asserts the limit, with no launch of its own."""
    checks.check_dtype(name, ids, (torch.int8, torch.uint8, torch.int16, *checks.INDEX_DTYPES))
    if ids.dtype == torch.int64 and not (is_sorted and ids.is_cuda):
        checks.check_values(ids < 2**31, f"{name} must be below 2^31", ids)
    return ids


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    labels: dict[str, Tensor],
    are_masks: bool,
    allow_self: bool,
    scale: float | None,
    cu_seqlens: Tensor | None,
    parameters: dict[str, float | None],
    cache: QKSparseCache | None,
    layer_idx: int,
) -> Tensor:
    """Check what both ops take, and go on."""
    if cache is not None and not isinstance(cache, QKSparseCache):
        raise TypeError(f"cache must be a QKSparseCache, got {type(cache).__name__}")
    if cache is not None and cu_seqlens is not None:
        raise ValueError("give cache or cu_seqlens, not both")
    is_plain = cache is None and cu_seqlens is None
    q, k, v = checks.prepare_qkv(q, k, v, keys="as many or more" if is_plain else "as many")
    batch, tokens, heads, dim = q.shape
    (q_name, q_labels), (k_name, k_labels) = labels.items()
    check = checks.check_mask if are_masks else checks.check_shape
    check(q_name, q_labels, "B T H", B=batch, T=tokens, H=heads)
    check(k_name, k_labels, "B T Hkv", B=batch, T=k.shape[1], Hkv=k.shape[2])
    checks.check_same_device(q=q, **labels)
    if are_masks:
        q_labels, k_labels = q_labels.detach(), k_labels.detach()
    else:
        is_sorted = cache is None and k.shape[1] == tokens
        q_labels, k_labels = (_as_buckets(*x, is_sorted) for x in labels.items())
    offsets, packed = prepare_cu_seqlens(cu_seqlens, q), pack_parameters(maths, parameters)
    q, scale = checks.with_positive_scale(q, checks.resolve_scale("scale", scale, dim))
    call = Call(q, k, v, q_labels, k_labels, are_masks, allow_self, scale, packed, offsets)
    return attend(call) if cache is None else attend_and_append(call, cache, layer_idx)


@over_heads(2, q=2, k=2, v=2, q_keep=2, k_keep=2)
def qk_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_keep: Tensor,
    k_keep: Tensor,
    *,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    cache: QKSparseCache | None = None,
    layer_idx: int = 0,
    **parameters: float | None,
) -> Tensor:
    """Causal attention among the tokens that each head keeps, with gradients for q, k and v.

    A kept query i attends to the kept keys j ≤ i.

    Args:
        q: `[B,T,H,D]`. On CUDA, bf16 or fp16 (or fp32 under autocast), with D a multiple of 8
            up to 256.
        k: `[B,T,Hkv,D]`. Query head h uses KV head `h // (H // Hkv)`. Without `cu_seqlens` or a
            cache it may have more tokens than q, whose own are then the last.
        v: `[B,T,Hkv,D]`.
        q_keep: `[B,T,H]`, bool, int or float. A nonzero value keeps (it is not additive).
            It gets no gradient.
        k_keep: `[B,T,Hkv]`, likewise.
        scale: Defaults to D^-½.
        cu_seqlens: `[N+1]` offsets of sequences packed in one row (B=1), on q's device or the
            CPU. Tokens past the last offset are padding, and are dropped.
        cache: Holds the tokens before these, and is updated in place. Its keys get no gradient.
        layer_idx: Which of the cache's layers to use.
        **parameters: The fields of `maths.Parameters`. With `softcap=c`, each scaled score s
            becomes c·tanh(s/c).

    Returns:
        `[B,T,H,D]`. A dropped query, or one that sees no key, gives zeros and has no gradient.

    Raises:
        TypeError, ValueError: For a wrong shape, dtype or device. Offsets that fall or overshoot,
            and a fixed cache that overflows, raise on the CPU and trip an assertion on CUDA.
    """
    masks = {"q_keep": q_keep, "k_keep": k_keep}
    return _attend(q, k, v, masks, True, True, scale, cu_seqlens, parameters, cache, layer_idx)


@over_heads(2, q=2, k=2, v=2, q_bucket=2, k_bucket=2)
def hash_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_bucket: Tensor,
    k_bucket: Tensor,
    *,
    scale: float | None = None,
    allow_self: bool = True,
    cu_seqlens: Tensor | None = None,
    cache: QKSparseCache | None = None,
    layer_idx: int = 0,
    **parameters: float | None,
) -> Tensor:
    """Causal attention within buckets, with gradients for q, k and v.

    Query i attends to all the keys j ≤ i of its bucket, however uneven the buckets are.

    Args:
        q, k, v, scale, cu_seqlens, cache, layer_idx, **parameters: As for `qk_sparse_attn`.
        q_bucket: Integer `[B,T,H]`: any ids below 2^31. A negative one drops its token.
        k_bucket: `[B,T,Hkv]`, likewise.
        allow_self: Without it, only the keys j < i count.

    Returns:
        `[B,T,H,D]`. A dropped query, or one that sees no key, gives zeros and has no gradient.

    Raises:
        TypeError, ValueError: As `qk_sparse_attn` does. An id that is too large raises on the CPU
            and trips an assertion on CUDA.
    """
    ids = {"q_bucket": q_bucket, "k_bucket": k_bucket}
    options = scale, cu_seqlens, parameters, cache, layer_idx
    return _attend(q, k, v, ids, False, bool(allow_self), *options)


def check_bucket_count(n_buckets: int) -> None:
    """Require a count that `lsh_buckets` can make: each column of R gives two buckets."""
    checks.check_integer("n_buckets", n_buckets, least=2, most=2**20)
    if n_buckets % 2:
        raise ValueError(f"n_buckets must be even, got {n_buckets}")


def random_rotations(
    heads: int,
    dim: int,
    n_buckets: int,
    device: torch.device | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """An fp32 R for `lsh_buckets`: Gaussian, with unit columns."""
    shape = heads, dim, n_buckets // 2
    drawn = torch.randn(shape, generator=generator, device=device, dtype=torch.float32)
    return F.normalize(drawn, dim=1)


def lsh_buckets(
    x: Tensor,
    n_buckets: int,
    *,
    rotations: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Hash vectors by direction: the argmax of [xR, -xR], in fp32 whatever autocast says.

    Args:
        x: `[B,T,heads,D]`, in half precision or fp32.
        n_buckets: An even number, up to 2^20.
        rotations: R, as `[heads,D,n_buckets/2]`, used as given. By default each call draws a
            Gaussian one with unit columns, so give it to hash q and k alike. It may have fewer
            heads than x, as the keys do under GQA: each then serves its group of x's heads.
        generator: Where R is drawn from. It may be on the CPU.

    Returns:
        int32 `[B,T,heads]`.

    Raises:
        TypeError, ValueError: For a wrong shape, dtype, device or count.
    """
    checks.check_shape("x", x, "B T heads D")
    checks.check_head_size("x", x)
    checks.check_dtype("x", x, checks.scoring_dtypes(x))
    check_bucket_count(n_buckets)
    *_, heads, dim = x.shape
    if rotations is None:
        device = x.device if generator is None else generator.device
        drawn = random_rotations(heads, dim, n_buckets, device, generator)
        rotations = send("generator", drawn, x.device)
    checks.check_shape("rotations", rotations, "heads D half", D=dim, half=n_buckets // 2)
    if (own := rotations.shape[0]) != heads:
        if own == 0 or heads % own:
            raise ValueError(f"rotations must have a divisor of x's {heads} heads, got {own}")
        rotations = rotations.repeat_interleave(heads // own, 0)
    checks.check_dtype("rotations", rotations, checks.FLOAT_DTYPES)
    checks.check_same_device(x=x, rotations=rotations)
    return _lsh(x.detach(), rotations.detach().to(precise_dtype(x.dtype)))


@over_heads(2, x=2, rotations=0)
def _lsh(x: Tensor, rotations: Tensor) -> Tensor:
    return library.lsh(x, rotations)


def unit_keys(k: Tensor) -> Tensor:
    """L2-normalise the last axis, in at least fp32."""
    return F.normalize(k.to(precise_dtype(k.dtype)), dim=-1).to(k.dtype)


def check_rate(name: str, rate: float) -> None:
    """Require a probability."""
    if not 0 <= rate <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {rate}")


def random_keep(x: Tensor, drop_rate: float | Tensor) -> Tensor:
    """A mask for `[B,T,heads,D]` that drops each token of each head with this probability."""
    return torch.rand(x.shape[:3], device=x.device, dtype=torch.float32) >= drop_rate
