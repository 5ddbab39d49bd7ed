"""Writing a working task for the user to edit."""

from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path

from skerry.errors import UserError, describe
from skerry.terminal import command_line, one_line

_CONFIG = "task.toml"
_FILES = {
    _CONFIG: "the model and the settings",
    "train.csv": "prompts to train on, and their answers",
    "test.csv": "prompts that are held out",
    "rewards.py": "what makes a completion good",
}


def write_task(folder: Path) -> str:
    """Writes all of the files or none, and returns what to tell the user."""
    folder = folder.expanduser().absolute()
    try:
        with ExitStack() as undo:
            folder.mkdir(parents=True, exist_ok=True)
            for name in _FILES:
                with (folder / name).open("xb") as file:  # which also refuses a link that leads nowhere
                    undo.callback((folder / name).unlink)
                    file.write(files("skerry.configs").joinpath("init").joinpath(name).read_bytes())
            undo.pop_all()
    except FileExistsError as error:
        raise UserError(
            f"{error.filename} exists, so nothing was written; name a new folder: `skerry init FOLDER`"
        ) from None
    except OSError as error:
        raise UserError(f"{folder} cannot be written to ({describe(error)})") from error
    return "\n".join(
        [
            f"Wrote a task to {one_line(str(folder))}, in which a small model learns to reverse words:",
            *(f"  {name:12}{purpose}" for name, purpose in _FILES.items()),
            "Run it as it is, or put in your own prompts and reward first:",
            *[f"  {command_line('cd', folder)}"] * (not folder.samefile(".")),
            f"  skerry check {_CONFIG}",
            f"  skerry train {_CONFIG}",
        ]
    )
