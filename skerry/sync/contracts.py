"""Working a config's contracts out. That needs neither its data nor any weights."""

import inspect
import json
from pathlib import Path
from typing import Any

from skerry.config.canonical import canonical
from skerry.config.contracts import AlgorithmSpec, Contracts, EnvSpec, IslandContract, SessionContract
from skerry.config.inference import FrozenConfig
from skerry.config.learning import FunctionConfig
from skerry.config.references import sections
from skerry.config.remote import learning_code
from skerry.config.schema import Config, EnvConfig, LoraConfig
from skerry.envs.filters import BUILT_IN_FILTERS
from skerry.hashing import digest
from skerry.model.source import ModelSource, find_model
from skerry.sync.parts import Trained
from skerry.user_code import source_hash

_FRAGMENTS = 4


def algorithm_spec(config: Config) -> AlgorithmSpec:
    contents = {code: f"{source_hash(code)[:16]}:{code.rpartition(':')[2]}" for code in learning_code(config)}
    for section in sections([[env.algorithm, config.sampling_for(env)] for env in config.envs]):
        if isinstance(section, FrozenConfig) and not section.base_url:
            contents[section.model] = find_model(section.model, section.revision).identity
    envs = [EnvSpec.model_validate(_env_values(config, env, contents)) for env in config.envs]
    return AlgorithmSpec(
        loss=canonical(config.loss, contents),
        envs=[env for _, env in sorted({env.sha256: env for env in envs}.items())],
        **config.model_dump(include={"max_policy_age", "group_size", "refill", "retry_slots"}),
    )


def contracts_of(config: Config, model: ModelSource, trained: Trained) -> Contracts:
    assert config.islands is not None
    settings, spec = config.islands, algorithm_spec(config)
    shapes = {role: {name: list(t.shape) for name, t in tensors.items()} for role, tensors in trained.items()}
    island = IslandContract(
        model_identity=model.identity,
        revision=model.commit,
        architecture=None if model.commit else _architecture(model),
        chat_template=config.chat_template and digest("template", config.chat_template)[:16],
        layout_sha256=digest("layout", shapes),
        lora=config.lora and _lora_shape(config.lora, list(trained["actor"])),
        optimizer=config.optimizer,
        decay_steps=None if config.optimizer.schedule == "constant" else config.steps,
        dtype=config.trainer.dtype,
        spec_sha256=spec.sha256,
    )
    sessions = [
        SessionContract(
            role=role,
            island_sha256=island.sha256,
            spec_sha256=spec.sha256,
            roster=sorted(member.name for member in settings.members) if settings.is_strict else None,
            mode="strict" if settings.is_strict else "decoupled",
            fragments=1
            if settings.is_strict
            else settings.fragments or min(_FRAGMENTS, len(trained["actor"])),
            **settings.model_dump(include={"sync_every", "wire", "outer", "quorum", "max_staleness"}),
        )
        for role in trained
    ]
    return Contracts(spec=spec, island=island, sessions=sessions)


def _architecture(model: ModelSource) -> str:
    """From the file, as each release of transformers fills a loaded config in differently."""
    values = json.loads(Path(model.config.name_or_path, "config.json").read_bytes())
    return digest("architecture", [values | {"transformers_version": None}, sorted(model.stop_ids)])[:16]


def _env_values(config: Config, env: EnvConfig, contents: dict[str, str]) -> dict[str, Any]:
    algorithm = {k: v for k, v in canonical(env.algorithm, contents).items() if not k.endswith("_column")}
    return env.model_dump(include={"max_turns", "max_episode_tokens"}) | {
        "algorithm": algorithm,
        "filters": [_filter_values(check, contents) for check in env.filters],
        "sampling": canonical(config.sampling_for(env), contents),
    }


def _filter_values(check: FunctionConfig, contents: dict[str, str]) -> dict[str, Any]:
    """Without the name that it is counted under, or a built-in's defaults."""
    function = BUILT_IN_FILTERS.get(check.function)
    defaults = (
        {p.name: p.default for p in inspect.signature(function).parameters.values()} if function else {}
    )
    args = {
        name: value for name, value in check.args.items() if name not in defaults or defaults[name] != value
    }
    return {"function": contents.get(check.function, check.function), "args": args}


def _lora_shape(lora: LoraConfig, names: list[str]) -> LoraConfig:
    layers = {name.rpartition(".lora_")[0].rpartition(".")[2] for name in names}
    return LoraConfig(rank=lora.rank, alpha=lora.alpha or 2 * lora.rank, target_modules=sorted(layers))
