"""A loaded model, and whether the tuned path can serve it."""

import logging
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, GradientCheckpointingLayer
from transformers.generation.configuration_utils import GenerationConfig

from skerry.config.schema import LoraConfig, TrainerConfig
from skerry.errors import UserError, describe
from skerry.model.attention import IMPLEMENTATION, Attention, TreeAttention, soft_cap
from skerry.model.cpu import keep_freed_memory, tune_layers
from skerry.model.lora import add_lora, fuse_adapters, load_adapter, merge_adapter
from skerry.model.source import ModelSource, progress_bars_off
from skerry.model.tree import PrefixTree

logger = logging.getLogger(__name__)

# A probe cannot find what shows only in long sequences, so an architecture is listed once it is tested.
TUNED_ARCHITECTURES = frozenset(
    ["gemma", "gemma2", "gemma3_text", "gpt2", "granite", "llama", "mistral", "olmo2", "qwen2", "qwen3"]
)


class Policy:
    """The one copy of the model that the local engine samples from and the trainer updates."""

    def __init__(
        self,
        module: Any,
        stop_ids: frozenset[int],
        lora: LoraConfig | None = None,
        seed: int = 0,
        staged: bool = False,
    ) -> None:
        self.module = module.eval()  # dropout stays off in training too
        self.stop_ids = stop_ids
        self.device: torch.device = module.device
        self.dtype: torch.dtype = module.dtype
        # A model's own sampling defaults would make the sampler differ from the trainer.
        module.generation_config = GenerationConfig(
            eos_token_id=sorted(stop_ids) or None, pad_token_id=min(stop_ids, default=0)
        )
        # Without its eager attention transformers ignores a soft cap.
        if getattr(module.config, "attn_logit_softcapping", None):
            module.set_attn_implementation("eager")
        self.tuned = self._can_be_tuned() and self._switch_to_tuned_path()
        self.adapters = add_lora(module, lora, seed).eval() if lora else None
        if not self.tuned:
            logger.warning("This %s model runs on the plain path, which is slower.", module.config.model_type)
            return
        fuse_adapters(module)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and ours all differ
        if self.device.type == "cpu" and self.dtype == torch.float32 and not staged:
            keep_freed_memory()
            tune_layers(module)

    def hidden_states(self, ids: Sequence[int], positions: Sequence[int], attention: Attention) -> Tensor:
        """The last layer's output [tokens, hidden]. Tuned path only."""
        inputs = torch.tensor([ids, positions], device=self.device)
        output = self.module.base_model(
            input_ids=inputs[:1], position_ids=inputs[1:], use_cache=False, skerry_attention=attention
        )
        return output.last_hidden_state.squeeze(0)

    def tree_states(self, tree: PrefixTree) -> Tensor:
        return self.hidden_states(tree.ids, tree.positions, TreeAttention(tree, self.device, self.dtype))

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, hidden] -> float32 [tokens, vocabulary], with Granite's scale and Gemma's soft cap."""
        config = self.module.config
        logits = self.module.get_output_embeddings()(hidden).float()
        if config.model_type == "granite":
            logits = logits / config.logits_scaling
        return soft_cap(logits, getattr(config, "final_logit_softcapping", None))

    def plain_logits(self, ids: Sequence[int], start: int = 0) -> Tensor:
        """float32 [tokens from `start` on, vocabulary] by the model's own forward pass. Plain path only."""
        inputs = torch.tensor([ids], device=self.device)
        output = self.module(input_ids=inputs, attention_mask=torch.ones_like(inputs), use_cache=False)
        return output.logits[0, start:].float()

    def checkpoint_activations(self) -> None:
        """transformers' own switch works only in training mode, which would turn dropout on."""
        for layer in self.module.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(_checkpointed, layer.forward)

    def saved_tensors(self) -> dict[str, Tensor]:
        """What `save` writes, by name. Tied weights are one object."""
        tensors = (self.adapters or self.module).state_dict(keep_vars=True)
        return {name: tensor for name, tensor in tensors.items() if not self.adapters or "lora_" in name}

    def save(self, folder: Path, tensors: dict[str, Tensor] | None = None) -> None:
        """In Hugging Face format and in the compute dtype. With LoRA, the adapters alone."""
        if self.adapters:
            self.adapters.save_pretrained(folder, save_embedding_layers=False, state_dict=tensors)
            self.module.generation_config.save_pretrained(folder)
        else:
            with progress_bars_off():  # files of this size are hashed and sent side by side
                self.module.save_pretrained(folder, state_dict=tensors, max_shard_size="2GB")

    def load(self, folder: Path) -> None:
        """Take the weights that `save` wrote."""
        if self.adapters:
            load_adapter(self.adapters, folder)
        else:
            with progress_bars_off():
                saved = type(self.module).from_pretrained(folder, dtype=self.dtype)
            self.module.load_state_dict(saved.state_dict())

    def _can_be_tuned(self) -> bool:
        config = self.module.config
        rope = str(getattr(config, "rope_parameters", ""))
        return (
            config.model_type in TUNED_ARCHITECTURES
            and not getattr(config, "use_bidirectional_attention", False)
            # These change their frequencies with the longest sequence of a batch.
            and not ("dynamic" in rope or "longrope" in rope)
        )

    @torch.no_grad()
    def _switch_to_tuned_path(self) -> bool:
        """Switch if a small tree gives the stock logits, which a new transformers release might change."""
        stock = self.module.config._attn_implementation
        sequences = [(5, 6, 7, 8), (5, 6, 9, 10, 11)]
        expected = self.plain_logits(sequences[1]).softmax(-1)
        self.module.set_attn_implementation(IMPLEMENTATION)
        tree = PrefixTree(sequences)
        try:
            found = self.logits(self.tree_states(tree)[tree.paths[1]]).softmax(-1)
            if (found - expected).abs().sum(-1).mean() < (1e-3 if self.dtype == torch.float32 else 0.2):
                return True
        except (TypeError, AttributeError) as error:
            logger.warning("The tuned path does not fit this transformers release (%s).", describe(error))
        self.module.set_attn_implementation(stock)
        return False


def _checkpointed(forward: Any, *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    return checkpoint(forward, *arguments, use_reentrant=False, **keywords)


def choose_device(config: TrainerConfig) -> tuple[torch.device, torch.dtype]:
    automatic = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(automatic if config.device == "auto" else config.device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"trainer.device is {config.device}, but torch sees {torch.cuda.device_count()} GPUs")
    if config.dtype != "auto":
        return device, getattr(torch, config.dtype)
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return device, torch.bfloat16 if has_bf16 else torch.float32


def load_module(source: ModelSource, dtype: torch.dtype) -> Any:
    location = source.fetch()
    try:
        with nullcontext() if sys.stderr.isatty() else progress_bars_off():
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                location, revision=source.commit, dtype=dtype, output_loading_info=True
            )
    except Exception as error:
        raise UserError(f"the weights of {source.name!r} cannot be loaded ({describe(error)})") from error
    module, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"model {source.name!r} lacks {len(missing)} of its tensors, such as {missing[0]}")
    if getattr(module, "is_quantized", False):
        raise UserError(
            f"model {source.name!r} is quantised, which the trainer and the local engine cannot load; use "
            "its original, or for a frozen model an endpoint"
        )
    return merge_adapter(module, source.adapter) if source.adapter else module


def load_policy(
    source: ModelSource,
    config: TrainerConfig,
    lora: LoraConfig | None = None,
    seed: int = 0,
    staged: bool = False,
) -> Policy:
    """A staged policy is still to be sharded, so it stays on the CPU as views of the mapped files."""
    device, dtype = choose_device(config)
    module = load_module(source, dtype)
    if not staged:
        # Loaded tensors may be views of the mapped file, whose alignment can change how BLAS rounds.
        for parameter in module.parameters():
            parameter.data = parameter.data.to(device, copy=True)
        module.to(device)
    policy = Policy(module.requires_grad_(), source.stop_ids, lora, seed, staged)
    if policy.adapters:
        policy.adapters.active_peft_config.revision = source.commit
        policy.adapters.active_peft_config.base_model_name_or_path = source.name
    return policy
