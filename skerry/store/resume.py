"""Deciding where a start picks up: at a checkpoint, at another run's, or from scratch."""

from skerry.config.canonical import ResolvedConfig
from skerry.errors import UserError
from skerry.store.checkpoints import Manifest
from skerry.store.run_store import Origin, RunInfo, RunStore
from skerry.terminal import command_line


def rewind(store: RunStore, resolved: ResolvedConfig, fork: str | None) -> Manifest | None:
    """Bring the store back to the checkpoint to go on from, if there is one. The caller is its writer."""
    info, stored = store.info(), store.config()
    changes = resolved.differences(stored) if stored else []
    checkpoint = store.checkpoints.newest_intact()
    origin = info.origin if info else None
    is_new_origin = fork is not None and not _is_origin(fork, origin)
    first_version = origin.policy_version if origin else 0
    if checkpoint and checkpoint.policy_version > first_version:
        if is_new_origin:
            raise UserError(
                f"{store.root} has already trained, and not from {fork}; give the fork a new name"
            )
        if changes:
            raise UserError(
                f"{store.root} was trained with other settings ({'; '.join(changes)}). Restore them, or go "
                f"on from its weights in a new run: --set name=NEW --from {command_line(store.root)}"
            )
    elif store.has_model() and any(step.policy_version > first_version for step in store.history.steps()):
        raise UserError(
            f"{store.root} has trained and exported a model, but its checkpoints are gone, so it cannot go "
            "on. Choose another name, or delete the folder."
        )
    elif changes or is_new_origin or (not checkpoint and (origin or not _evaluates_alike(stored, resolved))):
        checkpoint = _start_over(store, resolved, fork or (f"{origin.run}@{origin.step}" if origin else None))
    store.void_after(checkpoint.step if checkpoint else 0)
    store.write_config(resolved)
    return checkpoint


def _evaluates_alike(stored: ResolvedConfig | None, resolved: ResolvedConfig) -> bool:
    """Places are left out, as each worker has its own copy of the code."""
    return stored is not None and all(
        [
            stored.config.eval == resolved.config.eval,
            [*stored.contents.values()] == [*resolved.contents.values()],
            stored.commit == resolved.commit,
        ]
    )


def _parse_fork(fork: str) -> tuple[RunStore, int | None]:
    location, _, step = fork.rpartition("@")
    return (RunStore(location), int(step)) if location and step.isdecimal() else (RunStore(fork), None)


def _is_origin(fork: str, origin: Origin | None) -> bool:
    source, step = _parse_fork(fork)
    if origin is None or step not in (None, origin.step):
        return False
    info = source.info()  # the source may have been moved or deleted since
    return str(source.root) == origin.run or (info is not None and info.id == origin.id)


def _start_over(store: RunStore, resolved: ResolvedConfig, fork: str | None) -> Manifest | None:
    """The run gets a new id, so that monitors do not mix the old records with the new."""
    found = _find_origin(store, resolved, fork) if fork else None
    store.remove_weights()  # first, or after a kill they would pass for the new origin's
    store.write_info(RunInfo(origin=found[2] if found else None))
    store.history.compact(through_step=-1)
    if found is None:
        return None
    source, manifest, _ = found
    store.checkpoints.copy_from(source.checkpoints, manifest)
    return manifest


def _find_origin(store: RunStore, resolved: ResolvedConfig, fork: str) -> tuple[RunStore, Manifest, Origin]:
    source, step = _parse_fork(fork)
    info, theirs = source.require_info(), source.config()
    if info == store.info():
        raise UserError("a run cannot be forked into itself; add --set name=NEW")
    manifest = source.checkpoints.newest_intact() if step is None else source.checkpoints.verified(step)
    if manifest is None or theirs is None:
        raise UserError(f"{source.root} has no checkpoint to fork")
    if theirs.canonical()["model"] != resolved.canonical()["model"]:
        raise UserError(f"{source.root} trained {theirs.config.model}, so its fork needs that model too")
    if resolved.config.steps <= manifest.step:
        raise UserError(f"a fork goes on counting from step {manifest.step}, so steps must be above that")
    origin = Origin(
        run=str(source.root), id=info.id, step=manifest.step, policy_version=manifest.policy_version
    )
    return source, manifest, origin
