import json
from pathlib import Path

import pytest
from tiny import REWARDS, cli

import skerry
from skerry.config.load import load_config
from skerry.config.remote import upload_config
from skerry.model.source import find_model
from skerry.run.evaluate import evaluate_config, with_model
from skerry.run.export import export_checkpoint
from skerry.run.plan import Plan
from skerry.storage.location import Location
from skerry.store.run_store import RunStore

pytestmark = pytest.mark.usefixtures("project", "prefect")


@pytest.mark.slow
def test_a_run_with_everything_on_s3_resumes_forks_and_exports_as_one_in_a_folder(bucket, model, project):
    local = skerry.train("config.toml")
    Location(model).copy_files_to(bucket / "base")
    for name in ("config.toml", "train.jsonl", "test.jsonl", "rewards.py"):
        Location(name).copy_to(bucket / "project" / name)
        Path(name).unlink()
    config, settings = f"{bucket}/project/config.toml", [f"store={bucket}/runs", f"model={bucket}/base"]
    skerry.train(config, [*settings, "steps=2"])
    status = skerry.train(config, settings)
    assert (status.weights_sha256, status.evals[-1]) == (local.weights_sha256, local.evals[-1])
    assert status.model_uri == f"{bucket}/runs/tiny/model"
    assert json.loads(cli("status", status.run, "--json").stdout) == status.model_dump()
    for store in (bucket / "forks", project / "forks"):
        fork = skerry.train(config, [*settings, f"store={store}"], fork=f"{status.run}@2")
        assert fork.weights_sha256 == local.weights_sha256
    folder, _ = export_checkpoint(RunStore(status.run), "last", True, None)
    assert find_model(str(folder)).identity == find_model(local.model_uri).identity


def test_an_adapter_on_s3_finds_its_base_there(bucket, model):
    Location(model).copy_files_to(bucket / "base")
    status = skerry.train("config.toml", [f"store={bucket}/runs", f"model={bucket}/base", "lora.rank=4"])
    adapter = json.loads((Location(status.model_uri) / "adapter_config.json").read_bytes())
    assert adapter["base_model_name_or_path"] == f"{bucket}/base"
    ((record, _),) = evaluate_config(with_model(load_config("config.toml"), status.run))
    assert record.reward == status.evals[-1].reward


def test_checking_a_model_on_s3_downloads_no_weights(bucket, model):
    Location(model).copy_files_to(bucket / "base")
    plan = Plan(load_config("config.toml", [f"model={bucket}/base"]))
    assert not plan.resolve().differences(Plan(load_config("config.toml")).resolve())
    assert not list(plan.model.mirror.folder.glob("*.safetensors"))


def test_an_upload_holds_what_the_code_imports_and_opens_and_nothing_else(bucket, project):
    (project / "lib").mkdir()
    (project / "lib/scale.py").write_text(
        "from pathlib import Path\nBY = int((Path(__file__).parent / 'by').read_text())"
    )
    (project / "lib/by").write_text("6")
    (project / "private.py").write_text("KEY = 1")
    Path("rewards.py").write_text("from lib.scale import BY\n" + REWARDS.replace("/ 6", "/ BY"))
    config = load_config("config.toml", [f"store={bucket}/runs"])
    values, before = upload_config(config, [Path("lib/by")]), Plan(config).resolve()
    assert str(project) not in json.dumps(values) and not any("private" in name for name in bucket.files())
    assert upload_config(config, [Path("lib/by")]) == values
    Path("rewards.py").unlink()
    Path("lib/by").unlink()
    assert not Plan(load_config(values)).resolve().differences(before)
    assert skerry.train(values, ["steps=1"]).steps[0].reward > 0


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("store=s3://no-such-bucket/runs", "s3://no-such-bucket/runs cannot be written to"),
        ("model={bucket}/nothing", "there are no files at"),
        ("envs.0.rewards=['{bucket}/nothing.py:f']", "nothing.py does not exist"),
    ],
)
def test_what_is_missing_on_s3_is_named(bucket, setting, message):
    with pytest.raises(skerry.UserError, match=message):
        skerry.train("config.toml", [setting.format(bucket=bucket)])
