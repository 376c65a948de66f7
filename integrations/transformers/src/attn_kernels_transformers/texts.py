"""From a dataset to the tokens that a warm-up trains and is evaluated on."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

Dataset = str | Iterable[str] | Iterable[Mapping[str, Any]]


def encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def opening(tokenizer: Any) -> list[int]:
    """The token that the tokenizer starts every text with, if any. Many heads attend to it."""
    return [x for x in tokenizer("").input_ids[:1] if x == tokenizer.bos_token_id]


def read_tokens(dataset: Dataset, tokenizer: Any, most: int) -> Tensor:
    """The dataset's texts end to end. It stops at `most` tokens, so a stream may be endless."""
    if isinstance(dataset, Mapping):
        raise TypeError(f"dataset must be one split, got a mapping of {', '.join(dataset)}")
    tokens: list[int] = []
    for row in [dataset] if isinstance(dataset, str) else dataset:
        text = row.get("text") if isinstance(row, Mapping) else row
        if not isinstance(text, str):
            found = f"the fields {list(row)}" if isinstance(row, Mapping) else type(row).__name__
            raise TypeError(f'a row must be a string or have one in "text", got {found}')
        if tokens and tokenizer.eos_token_id is not None:
            tokens.append(tokenizer.eos_token_id)
        tokens += encode(tokenizer, text.removeprefix("\ufeff").replace("\r\n", "\n"))
        if len(tokens) >= most:
            break
    return torch.tensor(tokens[:most], dtype=torch.long, device="cpu")
