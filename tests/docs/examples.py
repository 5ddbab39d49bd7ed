"""A check for each kind of block in the manual. Each raises if its example could not work."""

import ast
import csv
import json
import tomllib
from io import StringIO

import yaml
from docs.manual import PAGES, blocks

import skerry
from skerry.config.load import RECIPES, load_config
from skerry.envs.filters import BUILT_IN_FILTERS
from skerry.errors import UserError

RUN = {"name": "example", "model": "owner/model", "steps": 1, "sampling": {"max_tokens": 8}}
ENV = {"name": "example", "data": "tasks.csv"}


def whole_configs(fragment):
    """What a fragment may be part of: a run, an env or an algorithm, with rewards or without."""
    members = fragment.get("islands", {}).get("members", [])
    names = dict.fromkeys(name for m in members if isinstance(m, dict) for name in m.get("envs", []))
    for env in (ENV | {"rewards": ["exact_match"]}, ENV):
        own = fragment.get("envs") or [{"name": name} for name in names] or [{}]
        sampling = RUN["sampling"] | fragment.get("sampling", {})
        yield RUN | fragment | {"sampling": sampling, "envs": [env | each for each in own]}
        yield RUN | {"envs": [env | fragment]}
        for kind in ("grpo", "opd", "sao"):
            yield RUN | {"envs": [env | {"algorithm": {"type": kind} | fragment}]}


def check_toml(block):
    lines = block.text.splitlines()
    are_alternatives = len({line.partition("=")[0] for line in lines}) == 1
    for text in lines if are_alternatives else [block.text]:
        fragment = tomllib.loads(text)
        problems = []
        for values in [fragment] if block.file_name and "model" in fragment else whole_configs(fragment):
            try:
                check_config({"name": "example"} | values)
                break
            except UserError as error:
                problems.append(str(error))
        else:
            raise AssertionError("\n".join(problems))


def check_config(source, overrides=None):
    config = load_config(source, overrides)
    built_in = {*skerry.rewards.__all__, "llm_judge"}
    for env in config.envs:
        assert all(":" in reward.function or reward.function in built_in for reward in env.rewards)
        assert all(":" in check.function or check.function in BUILT_IN_FILTERS for check in env.filters)
    for key, values in config.sweep.parameters.items() if config.sweep else ():
        for value in values if isinstance(values, list) else [values.low, values.high]:
            load_config(source, {key: value})


def check_named_config(page, name, overrides):
    """A recipe, the nearest block of that name, or a stand-in for the reader's own file."""
    if (RECIPES / f"{name}.toml").exists():
        return check_config(name, overrides)
    assert name.isupper() or name.endswith((".toml", ".json")), f"{name} is no recipe"
    shown = (tomllib.loads(b.text) for p in [page, *PAGES] for b in blocks(p) if b.file_name == name)
    return check_config({"name": "example"} | next(shown, next(whole_configs({}))), overrides)


def check_python(block):
    """Imports and definitions run. Of the rest, which would train or need files, skerry's names resolve."""
    tree = ast.parse(block.text)
    compile(tree, str(block), "exec")
    kinds = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
    exec(compile(ast.Module([n for n in tree.body if isinstance(n, kinds)], []), str(block), "exec"), {})
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "skerry":
            assert hasattr(skerry, node.attr), node.attr
        starts = ("skerry.train", "skerry.sweep", "skerry.islands")
        is_start = isinstance(node, ast.Call) and ast.unparse(node.func) in starts
        if is_start and node.args and isinstance(node.args[0], ast.Constant):
            overrides = ast.literal_eval(node.args[1]) if node.args[1:] else None
            check_named_config(block.page, node.args[0].value, overrides)


def check_csv(block):
    rows = [row for row in csv.reader(StringIO(block.text), strict=True) if not row[0].startswith("#")]
    assert len({len(row) for row in rows}) == 1


def check_json(block):
    json.loads(block.text)


def check_yaml(block):
    list(yaml.safe_load_all(block.text))


def check_text(block):
    """Output or a diagram, in which no command may hide from its check."""
    assert not any(line.startswith(("$ ", "skerry ", "prefect ")) for line in block.text.splitlines())
