"""Reading the matrix of a linear submodule, so that the layer can absorb it into q and the output.

A wrapper, quantiser or hook may make the module's `weight` differ from what it multiplies by. So
any but a plain `nn.Linear` is called on the rows of an identity matrix, which gives that product
and its gradients whatever the module holds.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ._shared import checks
from ._shared.layers import is_plain_linear
from ._shared.runtime.sharding import local_heads

_UNIT = 16  # the identity's rows are about as long as a latent, so a bias does not round them away
_FP8_UNIT = 128  # in steps of a known scale: FP8 neither rounds nor clips it
_SAMPLES = 8
_TOLERANCE = 0.1  # a quantiser that rounds its input to 8 bits stays within this


def _faint(dtype: torch.dtype) -> float:
    """What stands for the identity's zeros: a quantiser may divide by a block's largest value."""
    return 2.0**-24 if dtype == torch.float16 else 2.0**-64


def _drops_out(module: nn.Module) -> bool:
    return any(isinstance(m, nn.Dropout) and m.training and m.p > 0 for m in module.modules())


def _gain(predicted: Tensor, actual: Tensor, width: int) -> Tensor:
    """Undo a quantiser's rounding of the unit, given its result for a row of many different values.

    Their own roundings nearly cancel. A gain that those could explain is taken to be exactly 1.
    """
    gain = (predicted * actual).sum() / predicted.square().sum()
    return gain.where((gain - 1).abs() > 2 * _TOLERANCE / width**0.5, 1)


def affine_map(
    name: str, module: nn.Module, inputs: Tensor, fp8_scale: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return the weight `[out,in]` and any bias `[out]` by which `module` maps `inputs` `[T,in]`.

    `fp8_scale` is `latent_attn`'s `activation_scale`.

    Raises:
        ValueError: If no such map gives what the module does for the last few inputs. On CUDA
            that trips a device assertion.
    """
    if is_plain_linear(module):
        return module.get_parameter("weight"), None
    width, samples = inputs.shape[1], inputs[-_SAMPLES:].detach().nan_to_num(0, 0, 0)
    unit = _UNIT if fp8_scale is None else _FP8_UNIT * fp8_scale.detach()
    units = unit * torch.eye(width + 1, width, dtype=inputs.dtype, device=inputs.device)
    ramp = unit * torch.linspace(-0.2, 0.25, width, dtype=inputs.dtype, device=inputs.device)
    probes = torch.cat([ramp[None], samples])
    results = local_heads(module(torch.cat([units.clamp(min=_faint(units.dtype)), probes])))
    bias = results[width]  # the last of the units is zero
    images = results[:width] - bias  # [in,out]
    if _drops_out(module):
        checks.warn(f"the dropout in {name} drops the same channels of every token's latent")
        return images.T / unit, bias
    with torch.no_grad():
        expected = results[width + 1 :].float()
        predicted, actual = probes.float() / unit @ images.float(), expected - bias
        error = (predicted - actual)[1:].norm() / expected[1:].norm()
        message = f"{name} must be linear in its input to be absorbed: within {_TOLERANCE} of it"
        checks.check_values(~(error > _TOLERANCE), message, error)
        gain = _gain(predicted[0], actual[0], width) if fp8_scale is None else 1
    return images.T * (gain / unit), bias


def _by_head(x: Tensor, maps: Tensor) -> Tensor:
    """`[T,H,in]` times `[H,in,out]`. `einsum` takes the host longer, which decoding feels."""
    return torch.bmm(x.transpose(0, 1), maps).transpose(0, 1)


class UpProjection(NamedTuple):
    """The maps from a latent to each head's key and value, `[H,size,rank]`, and any bias of both.

    The key's bias adds the same to all of a query's scores, so the softmax does not see it.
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
        fp8_scale: Tensor | None = None,
    ) -> "UpProjection":
        """Read a module that gives each head `plain` channels of key, and then its value."""
        weight, bias = affine_map("kv_b_proj", kv_b_proj, latents, fp8_scale)
        if (
            weight.shape[1] != latents.shape[1]
            or len(weight) <= heads * plain
            or len(weight) % heads
        ):
            raise ValueError(
                f"kv_b_proj must map {latents.shape[1]} channels to a key of {plain} and a value "
                f"for each of {heads} heads, got {weight.shape[1]} to {len(weight)}"
            )
        weight = weight.unflatten(0, (heads, -1))
        to_keys, to_values = weight.split([plain, weight.shape[1] - plain], 1)
        return cls(to_keys, to_values, None if bias is None else bias.view(heads, -1))

    def check_for_sink(self, latents: Tensor) -> None:
        """A sink would see a bias of the keys. Allow no more than what `_faint` inputs leave."""
        if self.bias is not None:
            bias = self.bias[:, : self.to_keys.shape[1]]
            message = "with a sink, kv_b_proj must give the keys no bias"
            checks.check_values(bias.abs() <= 2**10 * _faint(latents.dtype), message, bias)

    def _biased(self, values: Tensor) -> Tensor:
        return values if self.bias is None else values + self.bias[:, self.to_keys.shape[1] :]

    def keys_and_values(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """The per-head form's, `[S,H,size]` each."""
        k, v = ((latent @ w.flatten(0, 1).T).unflatten(1, w.shape[:2]) for w in self[:2])
        return k, self._biased(v)

    def absorb(self, q_plain: Tensor, q_rotary: Tensor) -> Tensor:
        """The absorbed form's q, which is multiplied by the latent itself."""
        return torch.cat([_by_head(q_plain, self.to_keys), q_rotary], -1)

    def expand(self, out: Tensor) -> Tensor:
        """Turn the absorbed form's mean of latents `[T,H,rank]` into values."""
        return self._biased(_by_head(out, self.to_values.mT))
