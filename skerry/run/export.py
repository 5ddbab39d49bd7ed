"""A run's weights as a Hugging Face model."""

from pathlib import Path

from safetensors.torch import load_file

from skerry.config.schema import TrainerConfig
from skerry.errors import UserError
from skerry.model.policy import load_policy
from skerry.model.source import find_model, save_tokenizer
from skerry.records import best_step
from skerry.storage.location import Location
from skerry.store.run_store import RunStore


def export_checkpoint(
    store: RunStore, which: str, merge: bool, output: Location | None
) -> tuple[Location, int]:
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
    if output and (output.children() or (not output.is_remote and Path(output).is_file())):
        raise UserError(f"{output} is not an empty folder")
    folder = output or store.root / "exports" / f"{step:06d}{'-adapter' * bool(config.lora and not merge)}"

    model = find_model(config.model, resolved.commit)
    if model.identity != resolved.canonical()["model"]:
        raise UserError(f"{config.model} has changed since {store.root} was trained from it")
    policy = load_policy(
        model, TrainerConfig.model_validate({"device": "cpu", "dtype": resolved.dtype}), config.lora
    )
    parameters = dict(policy.module.named_parameters())
    with store.checkpoints.folder(step).fetched(["weights.safetensors"]) as saved:
        for name, master in load_file(saved / "weights.safetensors").items():
            parameters[name].detach().copy_(master)
    if merge and policy.adapters:
        policy.adapters.merge_and_unload()
        policy.adapters = None

    with folder.replacing(is_ours=output is None) as local:
        policy.save(local)
        save_tokenizer(model, config, local)
    return folder, step
