"""Sets up .venv with pinned versions, then runs the quickstart or the tests. It needs only Python."""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BIN = ROOT / ".venv" / "bin"
COMMANDS = {
    "quickstart": (".", [BIN / "skerry", "train", "quickstart"]),
    "test": (".[dev]", [BIN / "pytest", "--numprocesses=2", "-m", "not slow"]),
    "benchmark": (".[benchmark]", [BIN / "python", ROOT / "benchmarks" / "compare.py"]),
}


def install(target: str) -> None:
    """Does nothing if this target was installed from the same files before."""
    constraints = ROOT / "infra" / "constraints.txt"
    inputs = f"{ROOT}{target}{constraints.read_text()}{(ROOT / 'pyproject.toml').read_text()}"
    stamp, digest = BIN.parent / f"installed{target}", hashlib.sha256(inputs.encode()).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    print("Installing into .venv. The first time, this takes a few minutes.", flush=True)
    if not (BIN / "pip").exists():
        venv.create(BIN.parent, with_pip=True, symlinks=True)
    pip = [BIN / "python", "-m", "pip", "install", "--quiet", "--constraint", constraints]
    if subprocess.run([*pip, "--editable", target], cwd=ROOT).returncode:
        sys.exit("pip could not install skerry.")
    stamp.write_text(digest)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("skerry needs Python 3.11 or later.")
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(f"usage: {sys.argv[0]} {'|'.join(COMMANDS)} [arguments]")
    target, command = COMMANDS[sys.argv[1]]
    install(target)
    os.execv(command[0], [*command, *sys.argv[2:]])
