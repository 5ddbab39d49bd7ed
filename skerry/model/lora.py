"""LoRA adapters through peft, which is imported only by the runs that use it."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from skerry.config.schema import LoraConfig
from skerry.errors import UserError, describe


def add_lora(module: Any, config: LoraConfig, seed: int) -> Any:
    """Freeze `module` and put adapters into it. Returns peft's handle on them."""
    import peft

    settings = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,  # type: ignore[arg-type]
        target_modules=config.target_modules or "all-linear",
        fan_in_fan_out=module.config.model_type == "gpt2",
        task_type="CAUSAL_LM",
    )
    layers = {name: layer for name, layer in module.named_modules() if not list(layer.children())}
    embeddings = (module.get_input_embeddings(), module.get_output_embeddings())
    allowed = [name for name, layer in layers.items() if layer not in embeddings and _is_matrix(layer)]
    for target in config.target_modules or ():
        if not any(name == target or name.endswith(f".{target}") for name in allowed):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in allowed))
            raise UserError(f"lora.target_modules: {target!r} is not one of this model's layers ({known})")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            # The adapters compute in the model's dtype; the optimizer keeps their float32 masters.
            return peft.get_peft_model(module, settings, autocast_adapter_dtype=False)
        except ValueError as error:
            raise UserError(f"LoRA cannot be added to this model ({describe(error)})") from error


def fuse_adapters(module: Any) -> None:
    """Add each adapter's product into its layer's output in place. peft makes three passes over that."""
    for layer in module.modules():
        if hasattr(layer, "lora_A"):
            layer.forward = partial(_adapted, layer)


def _adapted(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs = layer.base_layer(rows)
    if not layer.disable_adapters:
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        outputs.addmm_(rows @ down.T, up.T, alpha=layer.scaling["default"])
    return outputs.view(*inputs.shape[:-1], -1)


def load_adapter(adapters: Any, folder: Path) -> None:
    import peft

    peft.set_peft_model_state_dict(adapters, load_file(folder / "adapter_model.safetensors"))


def merge_adapter(module: Any, folder: str) -> Any:
    import peft

    return peft.PeftModel.from_pretrained(module, folder).merge_and_unload()


def _is_matrix(layer: Any) -> bool:
    return getattr(getattr(layer, "weight", None), "ndim", 0) == 2
