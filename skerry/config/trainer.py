"""Settings of the machines that train."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from skerry.config.section import Section


class TrainerConfig(Section):
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """For compute: bfloat16 on a GPU that has it, else float32. Master weights are always float32."""
    devices: PositiveInt | None = None
    """On each node. By default `placement.trainer.gpus` on a pool of its own, and else 1."""
    nodes: PositiveInt = 1
    """Machines that train together."""
    micro_batch_tokens: PositiveInt | None = None
    """Distinct tokens in one forward pass. By default 768 on a CPU and 8,192 on a GPU. Beyond a long shared
    prompt there is room for as many again, up to the prompt's length. It changes memory and speed, not the
    gradient. Running out of memory halves it."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    max_mismatch_kl: PositiveFloat | None = None
    """Sampler and trainer may disagree this much before the run stops. By default 0.001; 0.05 in bfloat16; 1
    with overlap."""
