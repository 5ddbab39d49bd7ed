"""A run's weights as a Hugging Face model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from safetensors.torch import load_file

from skerry.errors import UserError
from skerry.model.export import write_with_weights
from skerry.model.source import find_model
from skerry.records import best_step
from skerry.storage.location import Location
from skerry.store.islands_store import IslandsStore
from skerry.store.run_store import RunStore
from skerry.sync.export import export_round


@dataclass(frozen=True)
class Export:
    folder: Location
    unit: Literal["Step", "Round"]
    number: int
    run_id: str  # with the next, it finds the run in MLflow
    experiment: str


def export_run(run: str, which: str, merge: bool, output: Location | None) -> Export:
    if (info := (shared := IslandsStore(run)).info()) and (syncer := shared.syncer()):
        folder, number = export_global(shared, which, merge, output)
        return Export(folder, "Round", number, info.id, syncer.experiment)
    folder, number = export_checkpoint(store := RunStore(run), which, merge, output)
    resolved = store.config()
    assert resolved is not None
    return Export(folder, "Step", number, store.require_info().id, resolved.config.mlflow.experiment)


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
    folder = _target(store.root, step, bool(config.lora and not merge), output)
    model = find_model(config.model, resolved.commit)
    if model.identity != resolved.canonical()["model"]:
        raise UserError(f"{config.model} has changed since {store.root} was trained from it")
    with (
        store.checkpoints.folder(step).fetched(["weights.safetensors"]) as saved,
        folder.replacing(is_ours=output is None) as local,
    ):
        weights = load_file(saved / "weights.safetensors").items()
        write_with_weights(model, weights, local, resolved.dtype, config.lora, merge, config.chat_template)
    return folder, step


def export_global(
    store: IslandsStore, which: str, merge: bool, output: Location | None
) -> tuple[Location, int]:
    """Export the newest global weights of a run of islands. Returns their folder and round."""
    if which != "last":
        raise UserError("of a run of islands, only the last round can be exported")
    if (round := store.newest_round()) is None:
        raise UserError(f"{store.root} has no weights to export")
    is_adapter = bool(store.require_info().contracts.island.lora and not merge)
    folder = _target(store.root, round.number, is_adapter, output)
    export_round(store, round, merge, folder, is_ours=output is None)
    return folder, round.number


def _target(root: Location, number: int, is_adapter: bool, output: Location | None) -> Location:
    if output and (output.children() or (not output.is_remote and Path(output).is_file())):
        raise UserError(f"{output} is not an empty folder")
    return output or root / "exports" / f"{number:06d}{'-adapter' * is_adapter}"
