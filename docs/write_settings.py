"""Writes settings.md from the config's models and their docstrings."""

import json
import re
from pathlib import Path

from skerry.config.schema import Config

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """\
# Settings

Every key of a [config](config.md). This page is written by `python docs/write_settings.py` from the models in
[skerry/config](../skerry/config), so make changes there. A key with an empty default may be left out.
"""
# The page that explains a table.
GUIDES = {
    "sampling.source": "inference.md#frozen-models",
    "loss": "algorithms.md#losses",
    "lora": "algorithms.md#lora",
    "trainer": "deployments.md#several-devices-and-nodes",
    "inference": "inference.md",
    "checkpoint": "runs.md",
    "eval": "algorithms.md#evaluation",
    "mlflow": "watching.md#mlflow",
    "wandb": "watching.md#weights--biases-and-prime-intellect",
    "prime": "watching.md#weights--biases-and-prime-intellect",
    "placement": "deployments.md#placement",
    "sweep": "sweeps.md",
    "islands": "islands.md",
    "envs": "data.md",
    "envs.rewards": "rewards.md",
    "envs.algorithm": "algorithms.md",
    "envs.algorithm.critic": "algorithms.md#sao",
    "envs.filters": "algorithms.md#filters",
    "envs.environment": "environments.md",
}
WORDS = {"string": "text", "integer": "integer", "number": "number", "boolean": "true or false"}
BOUNDS = {"exclusiveMinimum": ">", "minimum": "≥", "exclusiveMaximum": "<", "maximum": "≤"}


class Reference:
    """A table has one section, under the first key that holds it. A tagged union is one table."""

    def __init__(self):
        schema = Config.model_json_schema()
        self.definitions = schema["$defs"]
        self.titles = {}  # by the names of a table's models
        self.sections = {}  # by title
        self.undocumented = []
        self.add_section("The run", "", [schema])

    def page(self):
        return "\n".join([INTRODUCTION, *self.sections.values()])

    def add_section(self, title, path, models):
        self.sections[title] = ""  # its place, ahead of the tables inside it
        is_union, rows = len(models) > 1, {}
        for model in models:
            for key, field in model["properties"].items():
                if not (is_union and key == "type"):
                    row = self.row(f"{path}.{key}".lstrip("."), field, key in model.get("required", ()))
                    rows.setdefault((f"`{key}`", *row), []).append(model)
        notes = [] if is_union or not path else [" ".join(models[0].get("description", "").split())]
        notes += [f"`type` is one of {types(models)}. Left out, it is the first."] if is_union else []
        notes += [f"See [{GUIDES[path].partition('.')[0]}]({GUIDES[path]})."] if path in GUIDES else []
        header = ["Key", *["With `type`"] * is_union, "Value", "Default", "Meaning"]
        lines = [header, ["---"] * len(header)]
        for (key, *rest), owners in sorted(rows.items(), key=lambda row: row[1] != models):
            lines.append([key, *([types(owners) if owners != models else "any"] if is_union else []), *rest])
        table = "".join(f"| {' | '.join(cell.replace('|', '&#124;') for cell in line)} |\n" for line in lines)
        self.sections[title] = "\n\n".join(filter(None, [f"## {title}", " ".join(notes).strip(), table]))

    def row(self, path, field, is_required):
        value, meaning = self.value(path, field), " ".join(field.get("description", "").split())
        if not meaning and "](#" not in value:
            self.undocumented.append(path)
        if is_required and "by default" not in meaning.lower():  # else a validator fills it in
            return value, "required", meaning
        default = field.get("default")
        if "](#" in value:  # the table's own section has its defaults
            items = default if isinstance(default, list) else []
            tag = default.get("type") if isinstance(default, dict) else None
            default = {"type": tag} if tag else [item["function"] for item in items]
        return value, "" if default in (None, [], {}) else f"`{toml(default)}`", meaning

    def value(self, path, schema, is_one_of_several=False):
        if "discriminator" in schema:
            return self.link(path, schema["oneOf"])
        if "$ref" in schema:
            is_table = "properties" in self.definition(schema)
            return self.link(path, [schema], is_one_of_several) if is_table else "anything"
        if options := schema.get("anyOf") or schema.get("oneOf"):
            several = sum("$ref" in option for option in options) > 1
            return " or ".join(self.value(path, o, several) for o in options if o.get("type") != "null")
        if "enum" in schema or "const" in schema:
            return ", ".join(f"`{choice}`" for choice in schema.get("enum") or [schema["const"]])
        if "prefixItems" in schema:
            return f"[{', '.join(self.value(path, item) for item in schema['prefixItems'])}]"
        if schema["type"] in ("array", "object"):
            kind = "list" if schema["type"] == "array" else "table"
            inner = self.value(path, schema.get("items") or schema["additionalProperties"])
            return kind if inner == "anything" else f"{kind} of {inner}"
        bounds = " and ".join(
            f"{sign} {toml(schema[name])}" for name, sign in BOUNDS.items() if name in schema
        )
        return f"{WORDS[schema['type']]} {bounds}".strip()

    def link(self, path, references, is_one_of_several=False):
        names, models = tuple(r["$ref"] for r in references), list(map(self.definition, references))
        if names not in self.titles:
            title = f"`{path}`" + (f" with `{models[0]['required'][0]}`" if is_one_of_several else "")
            self.titles[names] = title
            self.add_section(title, path, models)
        anchor = re.sub(r"[^\w -]", "", self.titles[names]).replace(" ", "-")
        return f"[{models[0]['required'][0] if is_one_of_several else 'table'}](#{anchor})"

    def definition(self, reference):
        return self.definitions[reference["$ref"].rpartition("/")[2]]


def types(models):
    return ", ".join(f"`{model['properties']['type']['const']}`" for model in models)


def toml(value):
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {toml(item)}' for key, item in value.items())} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    return f"{value:g}".replace("e-0", "e-") if isinstance(value, float) else json.dumps(value)


if __name__ == "__main__":
    PAGE.write_text(Reference().page(), encoding="utf-8")
