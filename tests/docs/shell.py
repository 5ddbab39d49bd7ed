"""Checking the manual's commands without running them. A program that has no check here fails."""

import ast
import os
import re
import runpy
import subprocess
import tomllib
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import yaml
from docs.examples import check_named_config
from docs.manual import ROOT, commands

from skerry.cli.main import app

# These take the reader's own files and values, so there is only the shell's syntax to check.
PLAIN = {"cat", "cd", "cp", "echo", "export", "head", "jq", "less", "ls", "mkdir", "openssl", "source"}
QUIET = {"print_error": False, "exit_on_error": False}


def check_sh(block):
    subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
    with patch.dict(os.environ):
        for words in commands(block.text):
            check_command(block.page, words)


def check_command(page, words):
    words = words[1:] if words[0] == "export" else words
    if not words:
        return
    if match := re.fullmatch(r"(SKERRY_\w+)=(.*)|[A-Z_]+=.*", words[0]):
        os.environ.update({match[1]: match[2]} if match[1] else {})
        return check_command(page, words[1:]) if words[1:] else check_named_config(page, "CONFIG", None)
    program, *arguments = words
    if "/" in program and Path(program).name not in CHECKS:
        assert os.access(ROOT / program, os.X_OK), f"{program} is no script of this repository"
    elif program not in PLAIN:
        assert Path(program).name in CHECKS, f"{program} needs a check in {__file__}"
        CHECKS[Path(program).name](page, arguments)


def check_skerry(page, arguments):
    if "--help" in arguments:
        return check_mention(arguments[: arguments.index("--help")])
    assert arguments[0] in app, f"skerry has no command {arguments[0]}"
    given = app.parse_args(arguments, **QUIET)[1].arguments
    if given.get("config"):
        check_named_config(page, given["config"], given.get("overrides"))


def check_mention(arguments):
    """A command in a sentence or a table may leave arguments out, or put optional ones in brackets."""
    if arguments and arguments != ["--help"]:
        assert arguments[0] in app, f"skerry has no command {arguments[0]}"
        known = {
            name for argument in app[arguments[0]].assemble_argument_collection() for name in argument.names
        }
        assert set(re.findall(r"--[\w-]+", " ".join(arguments))) <= {*known, "--help"}, arguments


def check_prefect(page, arguments):
    from prefect.cli._app import _app

    assert arguments[0] in _app, f"prefect has no command {arguments[0]}"
    command = _app.parse_args(arguments, **QUIET)[0]
    assert command.__module__.startswith("prefect."), "that would only print help"
    if arguments[:2] == ["deployment", "run"]:
        entries = yaml.safe_load((ROOT / "prefect.yaml").read_text())["deployments"]
        assert arguments[2].partition("/")[0] in {entry["entrypoint"].rpartition(".")[2] for entry in entries}


def check_python(page, arguments):
    if arguments[0] == "-c":
        return compile(arguments[1], "-c", "exec")
    if arguments[0] == "-m":
        if arguments[1] in CHECKS:
            return CHECKS[arguments[1]](page, arguments[2:])
        script, arguments = Path(find_spec(arguments[1]).origin), arguments[2:]
    else:
        script, arguments = ROOT / arguments[0], arguments[1:]
    if script == ROOT / "infra/bootstrap.py":
        words = runpy.run_path(str(script))["COMMANDS"][arguments[0]][1]
        return check_command(page, [*map(str, words), *arguments[1:]])
    assert options(arguments) <= names_in(script), f"{script} lacks one of {arguments}"


def check_pytest(page, arguments):
    for path in (word.partition("::")[0] for word in arguments if word.startswith("tests")):
        assert (ROOT / path).exists(), path


def check_pip(page, arguments):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert arguments[0] == "install"
    for named in re.findall(r"(?:\.|skerry)\[(.*?)\]", " ".join(arguments)):
        assert set(named.split(",")) <= set(extras), named


def check_docker(page, arguments):
    if arguments[0] == "build":
        stages = re.findall(r"(?mi)^FROM .* AS (\w+)", (ROOT / after("-f", arguments)).read_text())
        assert after("--target", arguments) in stages
    elif arguments[:2] == ["compose", "exec"]:
        assert arguments[2] in yaml.safe_load((ROOT / "infra/compose.yaml").read_text())["services"]
        check_command(page, arguments[3:])
    else:
        assert arguments[0] == "compose" and arguments[1] in ("build", "down", "logs", "ps", "up")


def check_kubectl(page, arguments):
    manifests = "".join(file.read_text() for file in (ROOT / "infra/kubernetes").glob("*.yaml"))
    assert {"apply", "create", "get", "logs"} & set(arguments[:3])
    assert "-k" not in arguments or (ROOT / after("-k", arguments) / "kustomization.yaml").exists()
    assert "-n" not in arguments or f"namespace: {after('-n', arguments)}\n" in manifests
    assert "generic" not in arguments or re.search(
        rf"secretKeyRef:\W+name: {after('generic', arguments)}\b", manifests
    )


def check_vllm(page, arguments):
    """Its options are among those that skerry passes itself, which other tests try on the real vLLM."""
    passed = set().union(*map(names_in, (ROOT / "skerry/inference").glob("vllm*.py")))
    assert arguments[0] == "serve" and options(arguments) <= {*passed, "host", "port"}


def check_wandb(page, arguments):
    from wandb.cli.cli import cli

    assert arguments[0] in cli.commands


def after(word, arguments):
    return arguments[arguments.index(word) + 1]


def options(arguments):
    return {word.partition("=")[0].removeprefix("--") for word in arguments if word.startswith("--")} - {
        "help"
    }


def names_in(script):
    nodes = ast.walk(ast.parse(script.read_text()))
    return {str(node.value).removeprefix("--") for node in nodes if isinstance(node, ast.Constant)}


CHECKS = {
    "skerry": check_skerry,
    "prefect": check_prefect,
    "python": check_python,
    "python3": check_python,
    "pytest": check_pytest,
    "pip": check_pip,
    "docker": check_docker,
    "kubectl": check_kubectl,
    "vllm": check_vllm,
    "wandb": check_wandb,
}
