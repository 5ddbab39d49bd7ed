"""An island's driver joining its run: the contract, its place among the members, and what it reports."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from skerry.config.schema import Config
from skerry.errors import TrainerLost, UserError
from skerry.model.source import find_model
from skerry.records import EvalRecord
from skerry.storage.locks import Superseded
from skerry.store.islands_store import IslandsStore, parse_push_id
from skerry.store.rounds import GlobalEval, IslandsInfo, Member, SyncerRecord
from skerry.store.run_store import ending
from skerry.sync.contracts import contracts_of
from skerry.sync.parts import trained_tensors

logger = logging.getLogger(__name__)


@contextmanager
def open_membership(config: Config) -> Iterator["Membership"]:
    """`config` is an island's own. One that does not fit the run is refused, and leaves no trace in it."""
    membership = Membership(config)
    with membership.lock.held():
        membership.report(state="running", steps=config.steps)
        try:
            yield membership
        except BaseException as error:
            if not isinstance(error, TrainerLost | ConnectionError):  # after which it comes back
                with suppress(OSError, Superseded):  # the first error is the one to report
                    membership.report(state=ending(error)[0])
            raise
        membership.report(state="finished")


class Membership:
    def __init__(self, config: Config) -> None:
        assert config.islands and config.islands.shared and config.island
        self.name, self._settings = config.island, config.islands
        self.store = IslandsStore(config.islands.shared)
        self.lock = self.store.member_lock(self.name)
        self.info, syncer = self._wait_for_syncer()
        if self.name in syncer.private and config.store == str(self.store.root / "islands"):
            raise UserError(
                f"island {self.name!r} is to keep its rollouts out of the shared store, but this config "
                f"gives it no other; set islands.members.{self.name}.store"
            )
        model = find_model(config.model, syncer.base.revision_for(config))
        self.commit = model.commit
        ours = contracts_of(config, model, trained_tensors(config, model.empty_module))
        changes = ours.differences(self.info.contracts)
        if self._settings.is_strict and config.steps != syncer.steps and not changes:
            changes = [f"steps: {syncer.steps} -> {config.steps}"]
        if changes:
            raise UserError(
                f"island {self.name!r} cannot join {self.store.root}, as it differs from that run (the run's "
                f"value -> the island's): {'; '.join(changes)}"
            )
        self._record = self.store.member(self.name) or Member(steps=config.steps)
        is_done = self._record.state == "finished" and self._record.steps >= config.steps
        if not is_done and not self.store.lock.has_holder():
            logger.warning("The syncer of %s is not running; `skerry islands` starts it.", self.store.root)

    @property
    def checkpoint_steps(self) -> int:
        """The most between two checkpoints, as the syncer keeps rounds back to them."""
        return self._settings.checkpoint_rounds * self._settings.sync_every

    def has_unevaluated_round(self) -> bool:
        return self.store.newest_number() > max((e.round for e in self._record.evals), default=-1)

    def report(self, **fields: object) -> None:
        self._record = self._record.model_copy(update=fields)
        self.lock.require()
        self.store.write_member(self.name, self._record)

    def report_evaluation(self, records: Sequence[EvalRecord], round: int) -> None:
        """Only the figures leave the island."""
        public = {"island": self.name, "round": round, "basis": "", "metrics": {}}
        earlier = [record for record in self._record.evals if record.round != round]
        self.report(evals=earlier + [GlobalEval(**record.model_dump() | public) for record in records])

    def require_patience(self, since: float) -> None:
        if time.monotonic() < since + 60 * self._settings.wait_minutes:
            return
        pushed = {key[0] for key in map(parse_push_id, self.store.inbox()) if key}
        missing = [name for name in self.info.contracts.session.roster or () if name not in pushed]
        awaited = ", ".join(missing) if missing and pushed else "the syncer"
        raise UserError(f"island {self.name!r} has waited islands.wait_minutes for {awaited}")

    def _wait_for_syncer(self) -> tuple[IslandsInfo, SyncerRecord]:
        deadline, has_warned = time.monotonic() + 60 * self._settings.wait_minutes, False
        while not ((info := self.store.info()) and (syncer := self.store.syncer())):
            if time.monotonic() > deadline:
                raise UserError(f"no syncer has created {self.store.root} within islands.wait_minutes")
            if not has_warned:
                logger.warning("Waiting for `skerry islands` to create %s.", self.store.root)
                has_warned = True
            time.sleep(1)
        return info, syncer
