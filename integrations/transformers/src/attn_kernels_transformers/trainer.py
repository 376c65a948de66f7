"""The indexers' loss in a `Trainer`: in its logs, and beside a loss that lacks it."""

from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from .decoder import decoder_of


def _plan_of(trainer: Any) -> Any:
    if (decoder := decoder_of(trainer.model)) is None:
        raise ValueError("the trainer's model must be patched or converted first")
    return decoder.attn_kernels


class _Logging(TrainerCallback):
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
    callback = _Logging(_plan_of(trainer), trainer.accelerator)
    trainer.callback_handler.callbacks.insert(0, callback)  # before those that write the logs out


class _Scaling(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self.plan, self.trainer = _plan_of(trainer), trainer

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        if self.trainer.is_deepspeed_enabled and self.trainer.accelerator.mixed_precision == "fp16":
            return  # DeepSpeed keeps its scale to itself, so a backward that needs it raises
        scaler = self.trainer.accelerator.scaler
        scale = 1.0 if scaler is None else scaler.get_scale()
        self.plan.loss_factor = scale / self.trainer.current_gradient_accumulation_steps

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.plan.loss_factor = None


def scale_indexer_loss(trainer: Any) -> None:
    """Train the indexers at the right scale under a `Trainer` whose loss is not the model's.

    TRL's trainers, label smoothing and `compute_loss_func` leave `indexer_loss` out, and their
    backward raises. With this call the indexers learn from it all the same: their gradient is the
    mean over the accumulated batches, and has the factor of PyTorch's fp16 scaler. It changes
    nothing where the loss is the model's.

    Raises:
        ValueError: If the trainer's model is neither patched nor converted.
    """
    trainer.add_callback(_Scaling(trainer))
