"""A model with other weights put in, in Hugging Face format."""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from skerry.config.schema import LoraConfig, TrainerConfig
from skerry.model.policy import load_policy
from skerry.model.source import ModelSource, save_tokenizer


def write_with_weights(
    model: ModelSource,
    weights: Iterable[tuple[str, Tensor]],
    folder: Path,
    dtype: str,
    lora: LoraConfig | None,
    merge: bool,
    chat_template: str | None,
) -> None:
    policy = load_policy(model, TrainerConfig.model_validate({"device": "cpu", "dtype": dtype}), lora)
    parameters = dict(policy.module.named_parameters())
    for name, values in weights:
        parameters[name].detach().copy_(values)
    if merge and policy.adapters:
        policy.adapters.merge_and_unload()
        policy.adapters = None
    policy.save(folder)
    save_tokenizer(model, chat_template, folder)
