"""Reading the matrix of a linear submodule, so that the layer can absorb it into q and the output.

A wrapper, quantiser or hook may make the module's `weight` differ from what it multiplies by. So
any but a plain `nn.Linear` is called on the rows of an identity matrix, which gives that product
and its gradients whatever the module holds.
"""

import torch
from torch import Tensor, nn

from ._shared import checks
from ._shared.layers import is_plain_linear
from ._shared.runtime.sharding import local_heads

_UNIT = 16  # the identity's rows are about as long as a latent, so a bias does not round them away
_SAMPLES = 8
_TOLERANCE = 0.1  # a quantiser that rounds its input to 8 bits stays within this


def _drops_out(module: nn.Module) -> bool:
    return any(isinstance(m, nn.Dropout) and m.training and m.p > 0 for m in module.modules())


def affine_map(name: str, module: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the weight `[out,in]` and any bias `[out]` by which `module` maps `inputs` `[T,in]`.

    Raises:
        ValueError: If no such map gives what the module does for the last few inputs. On CUDA
            that trips a device assertion.
    """
    if is_plain_linear(module):
        return module.get_parameter("weight"), None
    width, samples = inputs.shape[1], inputs[-_SAMPLES:].detach().nan_to_num(0, 0, 0)
    units = _UNIT * torch.eye(width + 1, width, dtype=inputs.dtype, device=inputs.device)
    results = local_heads(module(torch.cat([units, samples])))
    bias = results[width]  # the last of the units is zero
    weight = (results[:width] - bias).T / _UNIT
    if _drops_out(module):
        checks.warn(f"the dropout in {name} drops the same channels of every token's latent")
        return weight, bias
    with torch.no_grad():
        expected = results[width + 1 :].float()
        error = (samples.float() @ weight.float().T + bias - expected).norm() / expected.norm()
        message = f"{name} must be linear in its input to be absorbed: within {_TOLERANCE} of it"
        checks.check_values(~(error > _TOLERANCE), message, error)
    return weight, bias
