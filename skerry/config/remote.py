"""Configs and code on S3, where workers that share no folder can reach them."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from skerry.config.inference import FrozenConfig
from skerry.config.paths import LITERAL_TABLES, anchor_paths
from skerry.config.references import CODE_KEYS, code_references, sections
from skerry.config.schema import Config
from skerry.errors import UserError, describe
from skerry.hashing import digest
from skerry.storage.checksums import describe_bytes
from skerry.storage.location import Location, in_threads
from skerry.storage.mirror import Mirror
from skerry.user_code import import_roots, source_file, source_files

_CODE_SUFFIX = ".code"
_STAND_IN = "/s3:"  # a folder that does not exist, in whose place "s3:/" is put back


def anchor_on_s3(values: dict[str, Any], folder: Location) -> None:
    """Resolve the relative paths of a config file that lies in `folder`."""

    def restore(_: str, text: str) -> str:
        return "s3:/" + os.path.normpath(text).removeprefix(_STAND_IN) if text.startswith(_STAND_IN) else text

    anchor_paths(values, [Path(_STAND_IN, str(folder).removeprefix("s3://"))])
    values.update(_map_texts(values, restore))


def fetch_code(values: dict[str, Any]) -> dict[str, Any]:
    """The same config values, naming local copies of the code that is on S3."""

    def fetch(key: str, text: str) -> str:
        if key not in CODE_KEYS or not text.startswith("s3://"):
            return text
        file, _, name = text.rpartition(":")
        upload, is_upload, inside = file.partition(f"{_CODE_SUFFIX}/")
        if is_upload:
            mirror = Mirror(Location(upload + _CODE_SUFFIX))
        else:
            mirror, inside = Mirror(Location(file).parent, lambda n: n.endswith(".py")), Location(file).name
        if inside not in mirror.sizes:
            raise UserError(f"{file} does not exist")
        return f"{mirror.fetch() / inside}:{name}"

    return dict(_map_texts(values, fetch))


def learning_code(config: Config) -> list[str]:
    """The user's code that decides how the run learns."""
    return code_references([config.loss, *([env.algorithm, env.filters] for env in config.envs)])


def local_models(config: Config) -> list[str]:
    frozen = [s.model for s in sections(config) if isinstance(s, FrozenConfig) and not s.base_url]
    return [model for model in [config.model, *frozen] if Path(model).is_dir()]


def upload_config(
    config: Config, included: Sequence[Path] = (), part: Config | None = None
) -> dict[str, Any]:
    """Copy the local data, code and models into the store. Returns config values that name the copies.

    With `part`, only what its envs need goes, and to its store.
    """
    part = part or config
    data = {source for env in part.envs for source in (env.data, env.eval_data) if isinstance(source, str)}
    files = [file for file in data if "://" not in file]
    code = list(dict.fromkeys([*code_references(part), *learning_code(config)]))
    return relocated(config, upload(part, [*files, *local_models(part)], code, included))


def upload(
    config: Config, paths: Sequence[str], references: Sequence[str], included: Sequence[Path] = ()
) -> dict[str, str]:
    """Returns each path's and each code reference's new spelling."""
    uploads, moved = Location(config.store) / ".uploads", {}
    for path in map(Path, paths):
        found = [p for p in path.iterdir() if p.is_file() and p.name[0] != "."] if path.is_dir() else [path]
        folder = _upload_files({file.name: file for file in found}, uploads, "")
        moved[str(path)] = str(folder if path.is_dir() else folder / path.name)

    by_root: dict[Path, dict[str, Path]] = {}
    for reference in references:
        if file := source_file(reference):
            by_root.setdefault(import_roots(file)[0], {})[reference] = file
    for extra in included:
        if not (extra.is_file() and any(extra.absolute().is_relative_to(root) for root in by_root)):
            raise UserError(f"{extra} cannot be included: it is not a file beside or below the config's code")
    for root, files in by_root.items():
        needed = {source for file in files.values() for source in source_files(file)}
        needed |= {folder / "__init__.py" for file in needed for folder in file.parents}
        needed |= {extra.absolute() for extra in included}
        named = {str(p.relative_to(root)): p for p in needed if p.is_relative_to(root) and p.is_file()}
        folder = _upload_files(named, uploads, _CODE_SUFFIX)
        moved |= {ref: ref.replace(str(root), str(folder), 1) for ref in files}
    return moved


def relocated(config: Config, moved: Mapping[str, str]) -> dict[str, Any]:
    values = config.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    return dict(_map_texts(values, lambda _, text: moved.get(text, text)))


def _upload_files(files: Mapping[str, Path], uploads: Location, suffix: str) -> Location:
    """The folder is named for its content, so an upload never changes under a run, and none is repeated."""
    sources = {name: Location(file) for name, file in sorted(files.items())}
    try:
        hashes = in_threads(lambda source: describe_bytes(source.blocks()).sha256, sources.values())
    except OSError as error:
        raise UserError(f"a file that the config names cannot be read ({describe(error)})") from error
    folder = uploads / (digest("upload", [list(sources), hashes])[:24] + suffix)
    in_threads(lambda name: sources[name].copy_to(folder / name), sources.keys() - folder.files().keys())
    return folder


def _map_texts(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    if isinstance(value, dict) and key not in LITERAL_TABLES:
        return {name: _map_texts(item, change, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(item, change, key) for item in value]
    return change(key, value) if isinstance(value, str) else value
