"""The global weights as a Hugging Face model."""

from skerry.errors import UserError
from skerry.model.export import write_with_weights
from skerry.model.source import find_model
from skerry.storage.location import Location
from skerry.store.islands_store import IslandsStore
from skerry.store.rounds import Round
from skerry.sync.merge import read_weights
from skerry.sync.parts import separated


def export_round(store: IslandsStore, round: Round, merge: bool, folder: Location, is_ours: bool) -> None:
    info, syncer = store.require_info(), store.syncer()
    assert syncer is not None
    contract, model = info.contracts.island, find_model(syncer.base.name, syncer.base.commit)
    if model.identity != contract.model_identity:
        raise UserError(f"{syncer.base.name} has changed since {store.root} was trained from it")
    weights = (
        entry
        for number, part in enumerate(info.parts)
        if part.role == "actor"
        for entry in separated(part, read_weights(store, info, round, number)).items()
    )
    with folder.replacing(is_ours) as local:
        write_with_weights(
            model, weights, local, contract.dtype, syncer.base.lora, merge, syncer.base.chat_template
        )
