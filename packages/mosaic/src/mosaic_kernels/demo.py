"""What the example needs to train under `torchrun` or alone."""

from ._shared.demo.world import World, join_world

__all__ = ["World", "join_world"]
