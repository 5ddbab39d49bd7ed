"""The parameters that all drivers take. The UI's form shows the first type of each."""

from typing import Any

ConfigParameter = str | dict[str, Any]
OverridesParameter = list[str] | dict[str, Any] | None
