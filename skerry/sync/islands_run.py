"""One start of a run of islands: checking that its members fit, waiting for its rounds, and its end."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch

from skerry.config.canonical import ResolvedConfig
from skerry.config.members import keeps_apart, launchers_view, member_config
from skerry.config.schema import Config
from skerry.errors import UserError
from skerry.model.policy import load_module
from skerry.model.source import ModelSource, find_model
from skerry.storage.location import Location
from skerry.storage.locks import Superseded
from skerry.store.islands_store import IslandsStore
from skerry.store.rounds import IslandsInfo, Push, Round, StartingModel, SyncerRecord
from skerry.store.run_store import ending, replace_model
from skerry.sync.contracts import contracts_of
from skerry.sync.crew import Crew, StartIsland
from skerry.sync.export import export_round
from skerry.sync.parts import cut, trained_tensors
from skerry.sync.syncer import Syncer, publish_start

logger = logging.getLogger(__name__)


def agreed_info(config: Config, model: ModelSource) -> IslandsInfo:
    """The contracts that all of the config's members share, and the parts of their weights."""
    assert config.islands is not None
    first, *others = [member_config(config, member.name) for member in config.islands.members]
    trained = trained_tensors(first, model.empty_module)
    contracts = contracts_of(first, model, trained)
    for other in others:
        own = trained if other.critic == first.critic else trained_tensors(other, model.empty_module)
        if changes := contracts_of(other, model, own).differences(contracts):
            raise UserError(
                f"islands may differ only in their tasks, but {first.name!r} -> {other.name!r} differ in "
                + "; ".join(changes)
            )
    return IslandsInfo(contracts=contracts, parts=cut(trained, contracts.session.fragments))


@contextmanager
def open_islands(
    config: Config, flow_run_id: str | None, on_dead_flow_run: Callable[[str], object], start: StartIsland
) -> Iterator["IslandsRun"]:
    """However the block ends, the islands that it started are stopped."""
    if config.islands is None:
        raise UserError("the config has no [islands] table, so there is nothing to sync")
    store = IslandsStore(Location(config.store) / config.name)
    previous = store.syncer()
    model = find_model(config.model, previous.base.revision_for(config) if previous else config.revision)
    info = agreed_info(config, model)
    with store.writing():
        _take_up(store, info)
        first = member_config(config, config.islands.members[0].name)
        record = SyncerRecord(
            flow_run_id=flow_run_id,
            steps=config.steps,
            roster=[member.name for member in config.islands.members],
            private=[m.name for m in config.islands.members if keeps_apart(config, m.name)],
            base=StartingModel(
                name=config.model,
                revision=config.revision,
                commit=model.commit,
                lora=config.lora,
                chat_template=first.chat_template,
            ),
            experiment=config.mlflow.experiment,
            launches=previous.launches if previous else {},
        )
        store.write_syncer(record)
        if previous and previous.flow_run_id and previous.flow_run_id != flow_run_id:
            on_dead_flow_run(previous.flow_run_id)
        crew = Crew(store, config, record, start)
        try:
            yield IslandsRun(config, model, store, crew)
        except BaseException as error:
            record.state, record.error = ending(error)
            if not isinstance(error, Superseded):  # else they are its successor's now
                crew.stop()
            with suppress(OSError, Superseded):  # the first error is the one to report
                store.write_syncer(record)
            raise
        record.state = "finished"
        store.write_syncer(record)


def merged_rounds(root: Location) -> int:
    return max(0, IslandsStore(root).newest_number())


def _take_up(store: IslandsStore, info: IslandsInfo) -> None:
    """A run that has merged nothing starts over under changed settings."""
    stored = store.info()
    changes = info.contracts.differences(stored.contracts) if stored else []
    if changes and merged_rounds(store.root):
        raise UserError(
            f"{store.root} was trained with other settings ({'; '.join(changes)}). Restore them, or give "
            "this run a new name."
        )
    if changes or not stored:
        store.start_over(info)


class IslandsRun:
    syncer: Syncer  # from `start` on

    def __init__(self, config: Config, model: ModelSource, store: IslandsStore, crew: Crew) -> None:
        assert config.islands is not None
        self.store, self.info = store, store.require_info()
        self.resolved = ResolvedConfig(
            config=launchers_view(config),
            contents={config.model: model.identity},
            commit=model.commit,
            dtype=config.trainer.dtype,
        )
        self._config, self._settings, self._model, self._crew = config, config.islands, model, crew
        self._launched = [member.name for member in self._settings.members if not member.by_hand]
        self._due: list[Push] = []
        self._looked_at, self._active_at = 0.0, time.monotonic()
        self._has_seen_any = self._has_warned = False

    def start(self) -> None:
        """The islands load while the starting weights are written."""
        self._crew.launch([name for name in self._launched if name not in self._crew.running])
        self._crew.poll(())
        if not self.store.round_numbers():
            config = member_config(self._config, self._settings.members[0].name)
            # Under LoRA the model only gives its shapes.
            load = partial(load_module, self._model, torch.bfloat16 if config.lora else torch.float32)
            publish_start(self.store, self.info, trained_tensors(config, load))
        self.syncer = Syncer(self.store, self._settings)

    def wait_for_round(self) -> int | None:
        """The number of the round that is due, or None once no island has more to push."""
        while True:
            is_over = self._look_at_islands()  # first, as one may push and leave meanwhile
            if due := self.syncer.due():
                self._due = due
                return self.syncer.round.number + 1
            if is_over and (self._settings.is_strict or not self.syncer.has_pushes):
                return None
            time.sleep(self.store.poll_seconds)

    def merge(self) -> Round | None:
        return self.syncer.merge(self._due)

    def export(self) -> None:
        round, store = self.syncer.round, self.store
        self.syncer.tidy()
        if round.number and not store.model_uri(round.number):
            write = partial(export_round, store, round, False, is_ours=True)
            replace_model(store.root, store.lock, round.number, write)

    def finish(self) -> None:
        """Islands that left before the last round come back to evaluate it: only they have the tasks."""
        finished = [name for name, state in self._crew.ended.items() if state.phase == "finished"]
        evals = {name: member.evals for name in finished if (member := self.store.member(name))}
        self._crew.launch(
            [n for n, found in evals.items() if found and found[-1].round < self.syncer.round.number]
        )
        while self._crew.running:
            self._crew.poll(self.store.live_members())
            time.sleep(0.5)
        self._require_no_failure()
        if not self.syncer.round.number:
            raise UserError("no island has pushed anything")

    def _look_at_islands(self) -> bool:
        """Whether all have gone for good. It looks once a second."""
        if (now := time.monotonic()) < self._looked_at + 1:
            return False
        self._looked_at, live = now, self.store.live_members()
        self._crew.poll(live)
        if self._settings.is_strict:
            self._require_no_failure()
        if live or self._crew.running:
            self._active_at, self._has_seen_any = now, True
            return False
        awaited = ", ".join(self._awaited())
        if awaited and not self._has_warned:
            logger.warning("No island is running. Waiting for %s.", awaited)
            self._has_warned = True
        if awaited and now > self._active_at + 60 * self._settings.wait_minutes:
            if self._settings.is_strict:
                raise UserError(
                    f"round {self.syncer.round.number + 1} has waited islands.wait_minutes for {awaited}"
                )
            logger.warning("The run ends without %s, after islands.wait_minutes.", awaited)
            return True
        return not awaited

    def _awaited(self) -> list[str]:
        """Of the islands that are not running, those that should come or come back."""
        round, steps, names = self.syncer.round, self._config.steps, self.store.member_names()
        unfinished = [
            member.name for member in self._settings.members if round.settled_step(member.name, 0) < steps
        ]
        if self._settings.is_strict or not self._has_seen_any:
            return unfinished
        members = {name: self.store.member(name) for name in [*unfinished, *names]}
        return [n for n, m in members.items() if n not in self._launched and (not m or m.state == "running")]

    def _require_no_failure(self) -> None:
        """A decoupled island that is cancelled has left."""
        fine = ("finished",) if self._settings.is_strict else ("finished", "cancelled")
        if failed := [name for name, state in self._crew.ended.items() if state.phase not in fine]:
            raise UserError("; ".join(map(self._crew.why_ended, failed)))
