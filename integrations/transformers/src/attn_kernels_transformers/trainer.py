"""The indexers' loss in `Trainer`'s logs."""

from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from .decoder import decoder_of


class _IndexerLossCallback(TrainerCallback):
    def __init__(self, plan: Any, accelerator: Any) -> None:
        self.plan, self.accelerator = plan, accelerator
        self.values: list[Tensor] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if self.plan.last_indexer_loss is not None:
            self.values.append(self.plan.last_indexer_loss)
            self.plan.last_indexer_loss = None

    on_substep_end = on_step_end

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> None:
        if "loss" in logs and self.values:
            mean = self.accelerator.reduce(torch.stack(self.values).nanmean(), "mean").item()
            logs["indexer_loss"] = state.log_history[-1]["indexer_loss"] = mean
            self.values.clear()


def log_indexer_loss(trainer: Any) -> None:
    """Have a `Trainer` log `indexer_loss` beside `loss`, as the mean of the batches since its last.

    Raises:
        ValueError: If the trainer's model is neither patched nor converted.
    """
    if (decoder := decoder_of(trainer.model)) is None:
        raise ValueError("the trainer's model must be patched or converted first")
    callback = _IndexerLossCallback(decoder.attn_kernels, trainer.accelerator)
    trainer.callback_handler.callbacks.insert(0, callback)  # before those that write the logs out
