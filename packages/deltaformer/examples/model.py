"""A small byte-level transformer."""

from typing import Any

import torch
from torch import Tensor, nn

from deltaformer_kernels import DeltaFormerAttention, DeltaFormerCache, reference

BYTE_VALUES = 256


class ReferenceAttention(DeltaFormerAttention):
    """The same layer on the dense PyTorch definition, for training only."""

    def forward(
        self, hidden_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None, None]:
        positions = torch.arange(hidden_states.shape[1], device=hidden_states.device)[None]
        out = reference.dense_attn(*self.project(hidden_states, positions), self.head_dim**-0.5)
        return self.o_proj(out.flatten(2)), None, None


class Block(nn.Module):
    def __init__(self, attention: DeltaFormerAttention, dropout: float) -> None:
        super().__init__()
        width = attention.hidden_size
        self.norm, self.attention, self.dropout = (
            nn.LayerNorm(width),
            attention,
            nn.Dropout(dropout),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, cache: DeltaFormerCache | None) -> Tensor:
        x = x + self.dropout(self.attention(self.norm(x), past_key_values=cache)[0])
        return x + self.dropout(self.mlp(x))


class LanguageModel(nn.Module):
    def __init__(
        self, attention: type[DeltaFormerAttention], layers: int, width: int, dropout: float
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTE_VALUES, width)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.blocks = nn.ModuleList(
            Block(attention(width, num_heads=4, layer_idx=index), dropout)
            for index in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTE_VALUES))

    def forward(self, tokens: Tensor, cache: DeltaFormerCache | None = None) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, cache)
        return self.head(x).float()

    @torch.no_grad()
    def generate(self, prompt: Tensor, count: int, temperature: float = 0.6) -> Tensor:
        """Continue `prompt` `[B,T]` by `count` bytes: one prefill, then a cached step for each."""
        cache, pieces = DeltaFormerCache(), [prompt]
        for _ in range(count):
            logits = self(pieces[-1], cache)[:, -1]
            pieces.append(torch.multinomial((logits / temperature).softmax(-1), 1))
        return torch.cat(pieces, dim=1)
