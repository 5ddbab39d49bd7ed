"""A run's weights as a Hugging Face model."""

import tempfile
from pathlib import Path

from safetensors.torch import load_file

from skerry.config.schema import Config, TrainerConfig
from skerry.errors import UserError
from skerry.model.policy import load_policy
from skerry.model.source import ModelSource, find_model
from skerry.records import best_step
from skerry.store.files import remove
from skerry.store.run_store import RunStore


def save_tokenizer(model: ModelSource, config: Config, folder: Path) -> None:
    """With the chat template that the run trained under, if its envs agree on one."""
    templates = {env.renderer_config.chat_template for env in config.envs}
    if len(templates) == 1 and isinstance(template := templates.pop(), str):
        model.tokenizer.chat_template = template
    model.tokenizer.save_pretrained(folder)


def export_checkpoint(store: RunStore, which: str, merge: bool, output: Path | None) -> tuple[Path, int]:
    """Export the checkpoint of a step, or the `best` or the `last`. Returns its folder and step."""
    info, resolved, kept = store.require_info(), store.config(), store.checkpoints.steps()
    if not (resolved and kept):
        raise UserError(f"{store.root} has no checkpoint to export")
    steps = {
        "last": kept[-1],
        "best": best_step(store.history.evals(), info.origin.step if info.origin else 0),
    }
    if not (which in steps or which.isdecimal()):
        raise UserError(f"--step is a number, `best` or `last`, not {which!r}")
    if (step := steps[which] if which in steps else int(which)) is None:
        raise UserError(f"{store.root} has no evaluation of a trained step, so none is the best")
    store.checkpoints.verified(step)
    config = resolved.config
    if output and output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise UserError(f"{output} is not an empty folder")
    folder = (
        output or store.root / "exports" / f"{step:06d}{'-adapter' * bool(config.lora and not merge)}"
    ).absolute()

    model = find_model(config.model, resolved.commit)
    if model.identity() != resolved.canonical()["model"]:
        raise UserError(f"{config.model} has changed since {store.root} was trained from it")
    policy = load_policy(
        model, TrainerConfig.model_validate({"device": "cpu", "dtype": resolved.dtype}), config.lora
    )
    parameters = dict(policy.module.named_parameters())
    for name, master in load_file(store.checkpoints.folder(step) / "weights.safetensors").items():
        parameters[name].detach().copy_(master)
    if merge and policy.adapters:
        policy.adapters.merge_and_unload()
        policy.adapters = None

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as staging:
        policy.save(Path(staging, "model"))
        save_tokenizer(model, config, Path(staging, "model"))
        if output is None:
            remove(folder)
        Path(staging, "model").replace(folder)
    return folder, step
