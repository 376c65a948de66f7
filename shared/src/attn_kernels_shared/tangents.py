"""Refusing forward-mode derivatives, which a `torch.library` operator would silently drop."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PROBE = torch.empty(0, device="cpu")


class _WithoutTangent(torch.autograd.Function):
    """PyTorch calls `jvp` if the tensor has a tangent, however transforms are nested around it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, name: str) -> Tensor:
        return x.new_empty(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.argument = inputs[1]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError(
            f"{ctx.argument} has a tangent, but these ops have no forward-mode derivative "
            "(torch.func.jvp, jacfwd or torch.autograd.forward_ad). Use backward(), or "
            "differentiate the plain PyTorch definition in the package's `reference` module"
        )


def _refuse(tensors: dict[str, Tensor | None]) -> None:
    for name, x in tensors.items():
        if x is not None:
            _WithoutTangent.apply(x, name)


def refuse_tangents(**tensors: Tensor | None) -> None:
    """Raise if a forward-mode derivative is being taken through any of these tensors."""
    if forward_ad.unpack_dual(_PROBE).primal is not _PROBE:  # forward mode is on
        torch.compiler.disable(_refuse)(tensors)  # the compiler does not see tangents
