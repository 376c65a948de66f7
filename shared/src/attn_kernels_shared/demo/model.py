"""A pre-norm transformer around a `Mixer`, which is one method's attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

BYTE_VALUES = 256


class Mixer(nn.Module):
    """Causal attention from `[B,T,width]` to the same, built as `Mixer(width, heads, context)`.

    Attributes:
        progress: How far training has come, from 0 to 1. The training loop sets it.
        measures: Figures about its last call in evaluation mode, by name.
    """

    def __init__(self) -> None:
        super().__init__()
        self.progress = 1.0
        self.measures: dict[str, Tensor] = {}

    def forward(self, x: Tensor, cache: Any) -> tuple[Tensor, Tensor | float]:
        """Return the output, and a loss of its own that training adds to the model's."""
        raise NotImplementedError

    def new_cache(self) -> Any:
        """A cache for all layers to generate with, or None if each step must reread the text."""
        return None


Method = Callable[[int, int, int], Mixer]


class Block(nn.Module):
    def __init__(self, mixer: Mixer, width: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.mixer, self.dropout = nn.LayerNorm(width), mixer, nn.Dropout(dropout)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, cache: Any = None) -> tuple[Tensor, Tensor | float]:
        mixed, own_loss = self.mixer(self.norm(x), cache)
        x = x + self.dropout(mixed)
        return x + self.dropout(self.mlp(x)), own_loss


class LanguageModel(nn.Module):
    def __init__(
        self, mixers: list[Mixer], width: int, dropout: float = 0.0, vocabulary: int = BYTE_VALUES
    ) -> None:
        super().__init__()
        self.mixers = mixers
        self.embedding = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.blocks = nn.ModuleList(Block(mixer, width, dropout) for mixer in mixers)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor, cache: Any = None) -> tuple[Tensor, Tensor | float]:
        """Return the logits, and the sum of the mixers' own losses."""
        x, own_losses = self.embedding(tokens), 0.0
        for block in self.blocks:
            x, own_loss = block(x, cache)
            own_losses = own_losses + own_loss
        return self.head(self.norm(x)).float(), own_losses

    @torch.no_grad()
    def generate(self, prompt: Tensor, count: int, temperature: float = 0.6) -> Tensor:
        """Continue `prompt` `[B,T]` by `count` tokens."""
        cache, text, unread = self.mixers[0].new_cache(), prompt, prompt
        for _ in range(count):
            logits = self(text if cache is None else unread, cache)[0][:, -1]
            unread = torch.multinomial((logits / temperature).softmax(-1), 1)
            text = torch.cat([text, unread], dim=1)
        return text
