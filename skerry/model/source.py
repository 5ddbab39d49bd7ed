"""Finding a model, and everything about it that can be known without its weights."""

import hashlib
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.generation.configuration_utils import GenerationConfig
from transformers.utils import logging

from skerry.errors import UserError, describe
from skerry.hashing import digest

if TYPE_CHECKING:  # trainer and sampler must load without fsspec
    from skerry.storage.mirror import Mirror

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


@dataclass(frozen=True)
class ModelSource:
    name: str  # a hub id, a folder, or one on S3
    commit: str | None  # None for a folder
    config: Any
    tokenizer: Any
    stop_ids: frozenset[int]
    adapter: str | None = None  # a folder whose LoRA adapter is merged in on loading
    mirror: "Mirror | None" = None

    @property
    def key(self) -> tuple[str, str | None, str | None]:
        """The same whenever one model is found again."""
        return self.name, self.commit, self.adapter

    @property
    def context_length(self) -> int | None:
        length = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return length if length and length > 0 else None

    @cached_property
    def known_ids(self) -> int:
        """Ids from this one on are padding of the output layer."""
        return max(self.tokenizer.get_vocab().values()) + 1

    def empty_module(self) -> Any:
        """The model's shape, without memory behind it."""
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(self.config)

    def fetch(self) -> str:
        """What transformers and vLLM can load it by. The weights of one on S3 are downloaded only now."""
        return str(self.mirror.fetch()) if self.mirror else self.name

    def content_sha256(self) -> str:
        """Unlike `identity`, it reads every weight of a model that has no commit."""
        parts = [self.identity, self.commit, self.config.to_json_string(), sorted(self.stop_ids)]
        for folder in filter(None, [None if self.commit else self.fetch(), self.adapter]):
            for path in _weight_files(Path(folder)):
                with path.open("rb") as file:
                    parts.append(hashlib.file_digest(file, "sha256").hexdigest())
        return digest("model", parts)

    @cached_property
    def identity(self) -> str:
        """Tells models apart wherever their folders lie. It samples the weights rather than read them."""
        from skerry.storage.location import Location, in_threads

        tokens = digest("tokenizer", [self.tokenizer.get_vocab(), self.tokenizer.chat_template])
        folders = [
            Location(folder) for folder in (None if self.commit else self.name, self.adapter) if folder
        ]
        pieces = []
        for folder in folders:
            for name in _weight_names([child.name for child in folder.children()]):
                size = (folder / name).size()
                pieces += [(folder / name, size * part // 256) for part in range(256)]
        weights = hashlib.sha256(b"".join(in_threads(lambda p: p[0].read_bytes(p[1], p[1] + 4096), pieces)))
        parts = [self.name] * bool(self.commit) + [f"weights {weights.hexdigest()[:12]}"] * bool(folders)
        return f"{' and '.join(parts)} with tokenizer {tokens[:12]}"


def find_model(name: str, revision: str | None = None) -> ModelSource:
    mirror = _mirror(name) if "://" in name else None
    folder, commit = mirror.fetch(_is_needed_at_once) if mirror else Path(name), None
    if (folder / "adapter_config.json").exists():
        return _find_adapter(name, folder)
    if not (mirror or folder.is_dir()):
        folder = _small_files_from_hub(name, revision)
        commit = folder.name
    return _read_model(name, folder, commit, mirror)


def _small_files_from_hub(name: str, revision: str | None) -> Path:
    try:
        with progress_bars_off():
            return Path(snapshot_download(name, revision=revision, allow_patterns=_SMALL_FILES))
    except GatedRepoError as error:
        raise UserError(
            f"model {name!r} is gated: ask for access on its page of the Hugging Face hub, "
            "then run `hf auth login` or set HF_TOKEN, on every machine that loads it"
        ) from error
    except Exception as error:
        raise UserError(
            f"model {name!r} is not a folder, and could not be fetched from the Hugging Face hub "
            f"({describe(error)})"
        ) from error


def _find_adapter(name: str, folder: Path) -> ModelSource:
    try:
        settings = json.loads((folder / "adapter_config.json").read_bytes())
        base_name = settings.get("base_model_name_or_path")
        has_tokenizer = (folder / "tokenizer_config.json").exists()
        own: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False) if has_tokenizer else None
    except Exception as error:
        raise UserError(f"the adapter {name!r} cannot be read ({describe(error)})") from error
    if not base_name or Path(base_name).resolve() == folder.resolve():
        raise UserError(f"the adapter {name!r} names no base model (base_model_name_or_path)")
    try:
        base = find_model(base_name, settings.get("revision"))
    except UserError as error:
        raise UserError(f"the adapter {name!r} needs its base, but {error}") from error
    if base.adapter:
        raise UserError(f"the base of the adapter {name!r} is an adapter too; merge {base_name!r} first")
    tokenizer = base.tokenizer if own is None else own
    # An adapter that has taught a base model to chat brings its own end of a turn.
    stop_ids = base.stop_ids | ({tokenizer.eos_token_id} - {None})
    return replace(base, adapter=str(folder), tokenizer=tokenizer, stop_ids=stop_ids)


def _read_model(name: str, folder: Path, commit: str | None, mirror: "Mirror | None") -> ModelSource:
    if not (folder / "config.json").exists():
        if (folder / "adapter_config.json").exists():
            raise UserError(f"model {name!r} is an adapter on the hub; download it, and name that folder")
        raise UserError(f"model {name!r} has no config.json, so it is not a transformers model")
    if not commit and not (_weight_names(mirror.sizes) if mirror else _weight_files(folder)):
        raise UserError(f"model {name!r} has no weights (*.safetensors)")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        has_defaults = (folder / "generation_config.json").exists()
        defaults = GenerationConfig.from_pretrained(folder) if has_defaults else config.get_text_config()
    except Exception as error:
        raise UserError(f"model {name!r} cannot be read ({describe(error)})") from error
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise UserError(f"model {name!r} is a {config.model_type}, not a causal language model")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"model {name!r} has no tokenizer files")
    listed = getattr(defaults, "eos_token_id", None)
    stop_ids = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}
    return ModelSource(name, commit, config, tokenizer, frozenset(stop_ids), mirror=mirror)


def save_tokenizer(model: ModelSource, chat_template: str | None, folder: Path) -> None:
    if chat_template:
        model.tokenizer.chat_template = chat_template
    model.tokenizer.save_pretrained(folder)


@contextmanager
def progress_bars_off() -> Iterator[None]:
    were_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_on:
            logging.enable_progress_bar()


def _mirror(name: str) -> "Mirror":
    from skerry.storage.location import Location
    from skerry.storage.mirror import Mirror

    mirror = Mirror(Location(name), lambda file: "/" not in file)
    if not mirror.sizes:
        raise UserError(f"there are no files at {name}")
    return mirror


def _is_needed_at_once(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in [*_SMALL_FILES, "adapter_*"])


def _weight_names(names: Collection[str]) -> list[str]:
    names = sorted(names)
    return [n for n in names if fnmatch(n, "*.safetensors")] or [
        n for n in names if fnmatch(n, "pytorch_model*.bin")
    ]


def _weight_files(folder: Path) -> list[Path]:
    return [folder / name for name in _weight_names([path.name for path in folder.iterdir()])]
