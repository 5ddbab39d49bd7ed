"""A trainer on one rank or several, reading and writing the store."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from skerry.algorithms.objective import Counts
from skerry.config.islands import Role
from skerry.episodes import Sample
from skerry.errors import UserError
from skerry.hashing import derive_seed
from skerry.hosts.blueprint import Blueprint
from skerry.hosts.payloads import read_sample, to_json
from skerry.model.policy import load_policy
from skerry.model.source import save_tokenizer
from skerry.records import StepRecord
from skerry.storage.checksums import Files, describe_files
from skerry.storage.location import Location
from skerry.store.islands_store import IslandsStore
from skerry.sync.session import Session, Standing
from skerry.trainer.trainer import Trainer, Update

if TYPE_CHECKING:
    from skerry.hosts.ranks import Ranks


class Training:
    def __init__(self, blueprint: Blueprint, checkpoint: Location | None, ranks: "Ranks | None") -> None:
        self._blueprint, self._ranks = blueprint, ranks
        config, layout = blueprint.config, ranks.layout if ranks else None
        seed = derive_seed(config.seed, "lora")
        # Loading again maps the same files, where a copy would take host memory on every rank.
        load = partial(load_policy, blueprint.model, config.trainer, config.lora, seed, staged=bool(ranks))
        self.trainer = Trainer(
            load(),
            config.trainer,
            config.optimizer,
            blueprint.objective,
            config.max_policy_age,
            layout,
            load,
            config.critic,
        )
        leads, self._session = not (layout and layout.rank), None
        with checkpoint.fetched() if checkpoint and leads else nullcontext() as folder:
            if checkpoint:
                self.trainer.load(folder)
            if leads and config.island and config.islands and config.islands.shared:
                self._session = self._join(IslandsStore(config.islands.shared), config.island, folder)

    def _join(self, store: IslandsStore, name: str, checkpoint: Path | None) -> Session:
        """transformers unties embeddings that the files hold apart, and such a head would never be synced."""
        synced = {name for part in store.require_info().parts if part.role == "actor" for name in part.shapes}
        if odd := synced ^ self.trainer.optimizer.masters.keys():
            raise UserError(f"the model's config.json and its weights disagree about {min(odd)}")
        return Session(store, name, self, checkpoint)

    def step(self, samples: Sequence[Sample], counts: Counts, lr: float) -> Update:
        self._announce("step", samples, counts, lr)
        return self.trainer.step(samples, counts, lr)

    def values(self, samples: Sequence[Sample]) -> list[list[float]]:
        self._announce("values", samples)
        return self.trainer.values(samples)

    def sync(self, record: StepRecord | None, is_last: bool) -> Standing:
        assert self._session is not None
        return self._session.sync(record, is_last).model_copy(update={"policy_version": self.trainer.version})

    def read(self, role: Role, names: Sequence[str]) -> Tensor:
        self._announce("read", role, names)
        return self.trainer.read(role, names)

    def write(self, role: Role, names: Sequence[str], values: Tensor) -> None:
        self._announce("write", role, names)
        self.trainer.write(role, names, values)

    def publish(self, folder: Path, probe: Sample) -> list[float]:
        self._announce("publish", probe)
        return self.trainer.publish(folder, probe)

    def save(self, folder: Location) -> Files:
        with folder.replacing() as local:
            self._announce("save")
            self.trainer.save(local)
            if self._session:
                self._session.save(local)
            return describe_files(Location(local))

    def export(self, folder: Location) -> None:
        with folder.replacing() as local:
            self._announce("export")
            self.trainer.export(local)
            save_tokenizer(self._blueprint.model, self._blueprint.config.chat_template, local)

    def close(self) -> None:
        if self._session:
            self._session.close()

    def follow(self) -> None:
        """On the other ranks: make rank 0's next call."""
        assert self._ranks is not None
        match self._ranks.listen():
            case ["step", samples, counts, lr]:
                self.trainer.step(list(map(read_sample, samples)), counts, lr)
            case ["values", samples]:
                self.trainer.values(list(map(read_sample, samples)))
            case ["read", role, names]:
                self.trainer.read(role, names)
            case ["write", role, names]:
                self.trainer.write(role, names, None)
            case ["publish", probe]:
                self.trainer.publish(None, read_sample(probe))
            case ["save"]:
                self.trainer.save(None)
            case ["export"]:
                self.trainer.export(None)

    def _announce(self, *call: object) -> None:
        if self._ranks:
            self._ranks.announce(to_json(call))
