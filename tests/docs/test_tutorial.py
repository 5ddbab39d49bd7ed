import os
from pathlib import Path

from cli.in_process import exit_code
from docs.manual import ROOT, blocks, commands
from safetensors.torch import load_file

from skerry.storage.location import Location
from skerry.store.listing import list_runs


def follow(page_blocks):
    """Do as a reader does: save each named block, and run the others."""
    for block in page_blocks:
        if block.file_name:
            Path(block.file_name).write_text(block.text)
        elif block.kind == "python":
            exec(block.text, {})
        elif block.kind != "text":
            for program, *arguments in commands(block.text):
                if program == "cd":
                    os.chdir(*arguments)
                else:
                    assert (program, exit_code(*arguments)) == ("skerry", 0), f"{block}: {arguments}"


def test_the_tutorial_runs_from_top_to_bottom(tmp_path, monkeypatch, model, prefect, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SKERRY_MODEL", str(model))
    follow(blocks(ROOT / "docs/tutorial.md"))

    assert "Message: Hello, order 48213 has not come" in capfd.readouterr().out
    runs = [(run.name, run.state, run.step) for run in list_runs(Location("runs")).runs]
    assert runs == [("gentler", "finished", 2), ("orders", "finished", 12)]
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (model, "order-model"))
    assert not any(after[name].equal(weight) for name, weight in before.items())
