"""Reading the matrix of `kv_b_proj`, so that the layer can absorb it into q and the output.

A wrapper, quantiser or hook may make a module's `weight` differ from what it multiplies by. So any
but a plain `nn.Linear` is called on the rows of an identity matrix, which gives its matrix and that
matrix's gradients. The same call takes a few real latents, to check that the module is linear.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._shared import checks
from ._shared.layers import is_plain_linear
from ._shared.runtime.sharding import local_heads

_DIAGONAL = 16  # the identity's rows are about as long as a latent, so a bias does not swamp them
_FP8_DIAGONAL = 128  # in steps of a known scale, FP8 neither rounds nor clips this
_SAMPLES = 4
_JITTER = 0.15  # a relative change that is larger than FP8's spacing

_NOT_LINEAR = (
    "the absorbed form needs a kv_b_proj that is linear to within its own rounding, has no "
    "dropout, is the same for every row of the batch and, beside a sink, has no bias. "
    "form='per_head' takes any module"
)


def _almost_zero(dtype: torch.dtype) -> float:
    """What stands for the identity's zeros: a quantiser may divide by a block's largest value."""
    return 2.0**-24 if dtype == torch.float16 else 2.0**-64


def has_nonlinear_part(module: nn.Module) -> bool:
    """Whether the module holds an activation or active dropout.

    Behind an adapter's matrix of zeros these change no result yet, but they do change gradients.
    """
    for part in module.modules():
        if isinstance(part, nn.Dropout):
            if part.training and part.p > 0:
                return True
        elif not isinstance(part, (nn.Identity, nn.ModuleDict, nn.ModuleList, nn.ParameterDict)):
            contents = [*part.children(), *part.parameters(), *part.buffers()]
            if not contents and part is not module:
                return True
    return False


def _learns_a_bias(module: nn.Module) -> bool:
    return any(x.requires_grad for name, x in module.named_parameters() if name.endswith("bias"))


def output_width(module: nn.Module, latents: Tensor) -> int:
    """The channels that this rank's `module` gives for each latent."""
    if is_plain_linear(module, with_bias=True):
        return module.get_parameter("weight").shape[0]
    return local_heads(module(latents[..., :1, :].detach())).shape[-1]


def _is_only_rounding(predicted: Tensor, actual: Tensor) -> Tensor:
    """Compare results `[B,3,samples,out]`: for some inputs, for them again, and for them jittered.

    Jitter draws a quantiser's errors anew, but hardly moves those of a smooth non-linearity. So the
    part of the error that stays must not exceed the part that changes.
    """
    first, again, jittered = (actual - predicted).unbind(1)
    floor = 2 * torch.finfo(actual.dtype).eps * actual[:, 0].norm(dtype=predicted.dtype)
    repeats = (first - again).norm() <= floor
    return repeats & ((first + jittered).norm() <= 2 * (first - jittered).norm() + floor)


def affine_map(
    module: nn.Module, inputs: Tensor, fp8_scale: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a weight `[out,in]`, a bias `[out]`, and whether they give what `module` does.

    `inputs` is `[S,in]` or `[B,S,in]`, and the module is called with the same batch axis.
    `fp8_scale` is `latent_attn`'s `activation_scale`.
    """
    batch, width = len(inputs) if inputs.ndim == 3 else 1, inputs.shape[-1]
    diagonal = _DIAGONAL if fp8_scale is None else _FP8_DIAGONAL * fp8_scale.detach()
    share = width // batch + 1  # of the identity's rows, which a row of zeros follows
    identity = diagonal * torch.eye(batch * share, width, dtype=inputs.dtype, device=inputs.device)
    identity = identity.clamp(min=_almost_zero(inputs.dtype)).view(batch, share, width)
    samples = inputs.flatten(0, -2)[:_SAMPLES].detach().nan_to_num(0, 0, 0).clamp(-256, 256)
    jitter = 1 + _JITTER * torch.arange(width, device=inputs.device).sin()
    probes = torch.stack([samples, samples, (samples * jitter).to(samples.dtype)])
    rows = torch.cat([identity, probes.flatten(0, 1).expand(batch, -1, -1)], 1)
    results = local_heads(module(rows if inputs.ndim == 3 else rows[0])).view(*rows.shape[:2], -1)

    images = results[:, :share].flatten(0, 1)
    bias = images[width]
    weight = (images[:width] - bias).T / diagonal
    with torch.no_grad(), torch.autocast("cuda" if inputs.is_cuda else "cpu", enabled=False):
        precise = checks.precise_dtype(results.dtype)
        predicted = F.linear(probes.to(precise), weight.to(precise), bias.to(precise))
        actual = results[:, share:].unflatten(1, probes.shape[:2])
        return weight, bias, _is_only_rounding(predicted, actual)


def key_and_value_sizes(channels: int, heads: int, plain: int) -> list[int]:
    """Split each head's share of `kv_b_proj`'s output channels."""
    if channels <= heads * plain or channels % heads:
        raise ValueError(
            f"kv_b_proj must give a key of {plain} channels and a value for each of {heads} heads, "
            f"got {channels} channels"
        )
    return [plain, channels // heads - plain]


def _can_read(x: Tensor) -> bool:
    """Whether the host may wait for a value. A compiled or captured graph cannot branch on one."""
    if x.is_meta or torch.compiler.is_compiling():
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _by_head(x: Tensor, maps: Tensor) -> Tensor:
    """`[T,H,in]` times `[H,in,out]`. `einsum` has more CPU overhead, which slows decoding."""
    return torch.bmm(x.transpose(0, 1), maps).transpose(0, 1)


class NotLinearError(ValueError):
    """`kv_b_proj` cannot be absorbed."""


class UpProjection(NamedTuple):
    """The maps from a latent to each head's key and value, `[H,size,rank]`, and any bias of both.

    The key's bias adds the same to all of a query's scores, so it changes only lse.
    """

    to_keys: Tensor
    to_values: Tensor
    bias: Tensor | None

    @classmethod
    def of(
        cls,
        kv_b_proj: nn.Module,
        latents: Tensor,
        heads: int,
        plain: int,
        *,
        fp8_scale: Tensor | None = None,
        allows_bias: bool = True,
    ) -> "UpProjection":
        """Read a module that gives each head `plain` channels of key, and then its value.

        Raises:
            NotLinearError: If it cannot be absorbed. In a compiled or captured graph, that trips
                a device assertion instead.
        """
        weight: Tensor
        if is_plain_linear(kv_b_proj):
            weight, bias = kv_b_proj.get_parameter("weight"), None
        elif has_nonlinear_part(kv_b_proj):
            raise NotLinearError(_NOT_LINEAR)
        else:
            weight, bias, fits = affine_map(kv_b_proj, latents, fp8_scale)
            if not allows_bias:  # allow no more than what the identity's almost-zeros leave
                fits = fits & (bias.abs().amax() <= 2**10 * _almost_zero(latents.dtype))
                fits, bias = fits & (not _learns_a_bias(kv_b_proj)), None
            if not _can_read(fits):
                checks.check_values(fits, _NOT_LINEAR, fits)
            elif not fits:
                raise NotLinearError(_NOT_LINEAR)
        checks.check_shape("kv_b_proj's weight", weight, "out R", R=latents.shape[-1])
        sizes = key_and_value_sizes(len(weight), heads, plain)
        to_keys, to_values = weight.unflatten(0, (heads, -1)).split(sizes, 1)
        return cls(to_keys, to_values, None if bias is None else bias.view(heads, -1))

    def absorb(self, q_plain: Tensor, q_rotary: Tensor) -> Tensor:
        """The absorbed form's q, which is multiplied by the latent itself."""
        return torch.cat([_by_head(q_plain, self.to_keys), q_rotary], -1)

    def expand(self, out: Tensor) -> Tensor:
        """Turn the absorbed form's mean of latents `[T,H,rank]` into values."""
        values = _by_head(out, self.to_values.mT)
        if self.bias is None:
            return values
        has_keys = out.any(-1, keepdim=True)  # a query without keys gives zeros
        return values.addcmul(has_keys.to(values.dtype), self.bias[:, self.to_keys.shape[1] :])

    def with_key_bias(self, lse: Tensor, q_plain: Tensor, scale: float) -> Tensor:
        """Turn the absorbed form's lse into that of the keys which `kv_b_proj` gives."""
        if self.bias is None:
            return lse
        return lse + scale * _by_head(q_plain, self.bias[:, : self.to_keys.shape[1], None])[..., 0]
