"""A real syncer and real sessions over a real store, around weights that a test moves by hand."""

from functools import partial

import torch
from tiny import wait_for

from skerry.config.contracts import AlgorithmSpec, Contracts, IslandContract, SessionContract
from skerry.config.islands import IslandsConfig
from skerry.records import StepRecord
from skerry.store.islands_store import IslandsStore
from skerry.store.rounds import IslandsInfo, Member
from skerry.sync.merge import read_weights
from skerry.sync.parts import cut, separated
from skerry.sync.session import Session
from skerry.sync.syncer import Syncer, publish_start

until = partial(wait_for, pause=0.005)

SHAPES = {"a": (20, 30), "b": (500,), "c": (7, 11), "d": (3,)}


def drawn(seed, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    return {name: scale * torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in SHAPES])


class Island:
    def __init__(self, sea, name, checkpoint=None, tensors=None):
        self.name, self.tensors = name, tensors or drawn(sum(name.encode()))  # unlike the global ones
        self._sea, self.step = sea, 0
        self._lock = sea.store.member_lock(name).held()
        self._lock.__enter__()
        sea.store.write_member(name, sea.store.member(name) or Member(steps=999))
        self.session = Session(sea.store, name, self, checkpoint)

    def read(self, role, names):
        return torch.cat([self.tensors[name].flatten() for name in names])

    def write(self, role, names, values):
        (part,) = [part for part in self._sea.info.parts if list(part.shapes) == names]
        self.tensors |= separated(part, values.clone())

    def train(self, change, tokens=1, is_last=False):
        self.step += 1
        self.tensors = {name: tensor + change[name] for name, tensor in self.tensors.items()}
        figures = {"reward": 0.5, "seconds": 1, "completion_tokens": tokens, "mismatch_kl": 0}
        record = StepRecord(step=self.step, policy_version=0, metrics={"trained_tokens": tokens}, **figures)
        return self.session.sync(record, is_last)

    def wait(self, round=0, is_last=False):
        """Until it need not, and has applied that round."""

        def is_through():
            standing = self.session.sync(None, is_last)
            return not standing.must_wait and standing.round >= round and standing

        return until(is_through)

    def close(self):
        self.session.close()
        self._lock.__exit__(None, None, None)


class Sea:
    def __init__(self, root, names=("east", "west"), **settings):
        self.settings = config = IslandsConfig(members=list(names), **{"sync_every": 1} | settings)
        spec = AlgorithmSpec(envs=[])
        island = IslandContract(model_identity="", layout_sha256="", spec_sha256=spec.sha256)
        session = SessionContract(
            role="actor",
            island_sha256=island.sha256,
            spec_sha256=spec.sha256,
            roster=sorted(names) if config.is_strict else None,
            fragments=config.fragments or 1,
            **config.model_dump(include={"mode", "sync_every", "wire", "outer", "quorum", "max_staleness"}),
        )
        self.start = drawn(0)
        contracts = Contracts(spec=spec, island=island, sessions=[session])
        self.info = IslandsInfo(contracts=contracts, parts=cut({"actor": self.start}, session.fragments))
        self.store, self.islands = IslandsStore(root), []
        self.store.poll_seconds = 0.1 * len(names) if root.is_remote else 0.01
        self.store.start_over(self.info)
        publish_start(self.store, self.info, {"actor": self.start})
        self.syncer = Syncer(self.store, config)
        self.islands += [Island(self, name) for name in names]
        self.members = [island for island in self.islands if island.wait()]

    def join(self, name, **options):
        self.islands.append(island := Island(self, name, **options))
        if not options:
            island.wait()
        return island

    def merge(self):
        return self.syncer.merge(until(self.syncer.due))

    def pushed(self, count):
        return until(lambda: len(ids := self.store.inbox()) >= count and ids)

    def round(self, changes):
        """A whole strict round."""
        for island, change in zip(self.members, changes, strict=True):
            island.train(change)
        merged = self.merge()
        assert not self.syncer.due()
        for island in self.members:
            island.wait()
        return merged

    def weights(self):
        round, tensors = self.store.newest_round(), {}
        for number, part in enumerate(self.info.parts):
            tensors |= separated(part, read_weights(self.store, self.info, round, number))
        return flat(tensors)

    def close(self):
        for island in self.islands:
            island.close()
