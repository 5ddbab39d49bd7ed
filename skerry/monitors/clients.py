"""What the optional monitors need before a run starts."""

import os
from importlib.util import find_spec

from skerry.config.schema import Config
from skerry.errors import UserError


def require_clients(config: Config) -> None:
    """An outage passes, but these would leave a whole run unreported."""
    if config.wandb:
        _require_extra("wandb", "wandb")
        if not (config.wandb.offline or os.environ.get("WANDB_MODE") in ("offline", "disabled")):
            _require_variable("wandb", "WANDB_API_KEY", ", or wandb.offline = true")
    if config.prime:
        _require_extra("prime", "prime_runs")
        _require_variable("prime", "PRIME_API_KEY")
        if not config.prime.team_id:
            _require_variable("prime", "PRIME_TEAM_ID", ", or prime.team_id")


def _require_extra(table: str, module: str) -> None:
    # A mere folder of that name, such as wandb leaves in a project, is found too, but has no origin.
    if not ((spec := find_spec(module)) and spec.origin):
        raise UserError(f"the config has [{table}], which needs an extra: pip install 'skerry[{table}]'")


def _require_variable(table: str, name: str, other_way: str = "") -> None:
    if not os.environ.get(name):
        raise UserError(f"the config has [{table}], which needs the environment variable {name}{other_way}")
