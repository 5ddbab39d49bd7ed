import re
from pathlib import Path

import pytest
from tiny import save_model

from skerry.config.load import load_config
from skerry.config.members import member_config
from skerry.errors import UserError
from skerry.flows.deploy import deploy
from skerry.model.source import find_model
from skerry.run.attempt import open_run
from skerry.run.check import check_config
from skerry.run.plan import Plan
from skerry.sync.contracts import algorithm_spec
from skerry.sync.islands_run import agreed_info, open_islands
from skerry.sync.membership import Membership

pytestmark = pytest.mark.usefixtures("project")

ISLANDS = ["islands.members=['east', 'west']"]
LAYERS = [f"{name}_proj" for name in ("v", "up", "q", "o", "k", "gate", "down")]
SAO = ["envs.0.algorithm.type=sao"]
SESSIONS = {
    "strict": ["lora.rank=4"],
    "dense": ["islands.mode=dense"],
    "sao": [*SAO, "islands.mode=decoupled"],
}


def config(*overrides):
    return load_config("config.toml", [*ISLANDS, *overrides])


def contracts(*overrides):
    settings = config(*overrides)
    return agreed_info(settings, find_model(settings.model)).contracts


def syncer(*overrides):
    return open_islands(config(*overrides), None, print, print)


@pytest.mark.parametrize("session", SESSIONS)
def test_islands_that_differ_only_in_their_tasks_join(session):
    Path("other.csv").write_text("question,answer\nSay more,1\n")
    own = [
        "envs.0.data=other.csv",
        "envs.0.prompt_column=question",
        "envs.0.eval_data=null",
        "envs.0.name=mine",
    ]
    own += ["envs.0.rewards=['similarity']", "seed=5", "groups_per_step=1", "trainer.micro_batch_tokens=99"]
    with syncer(*SESSIONS[session], "envs.0.data=s3://elsewhere/private.csv") as run:
        assert Membership(member_config(config(*SESSIONS[session], *own), "west")).info == run.info
    assert [s.role for s in run.info.contracts.sessions] == ["actor", "critic"][: 1 + (session == "sao")]


@pytest.mark.parametrize("session", SESSIONS)
@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("envs.0.algorithm={type = 'rloo'}", r"envs.0.algorithm.type: '(grpo|sao)' -> 'rloo'"),
        ("loss.type=cispo", r"loss.type: '(ipo|sao)' -> 'cispo'"),
        ("loss.kl_tau=0.5", "loss.kl_tau: 0 -> 0.5"),
        ("envs.0.filters=['truncated']", "envs.0.filters.0.function: 'zero_advantage' -> 'truncated'"),
        ("model=other", r"model_identity: 'weights \w+ with .*' -> 'weights"),
        ("lora.rank=2", r"lora.rank: 4 -> 2|lora: None -> {'rank': 2"),
        ("optimizer.lr=0.5", "optimizer.lr: 0.01 -> 0.5"),
        ("islands.wire=compressed", "islands.wire: 'float32' -> 'compressed'"),
    ],
)
def test_any_other_is_refused_before_a_model_loads(session, override, named, monkeypatch, project):
    save_model(project / "other", seed=1)
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", None)
    own = member_config(config(*SESSIONS[session], override), "west")
    with (
        syncer(*SESSIONS[session]) as run,
        pytest.raises(UserError) as refusal,
        open_run(own, None, None, print),
    ):
        pass
    assert re.search(f"island 'west' cannot join .*({named})", str(refusal.value))
    assert not run.store.member_names() and not Path(own.store).exists()


@pytest.mark.parametrize(
    ("ours", "theirs", "named"),
    [
        (SAO, [*SAO, "envs.0.algorithm.critic.bins=11"], "envs.0.algorithm.critic.bins: 51 -> 11"),
        (SAO, ["loss.type=sao"], r"islands.roles: \['actor', 'critic'\] -> \['actor'\]"),
        (
            ["lora.rank=4"],
            ["lora={rank = 4, target_modules = ['q_proj']}"],
            r"lora.target_modules: .* -> \['q_proj'\]",
        ),
        ([], ["islands.members=['west', 'north']"], "islands.roster.0: 'east' -> 'north'"),
        ([], ["steps=9"], "steps: 4 -> 9"),
        ([], ["envs.0.renderer_config.chat_template='{{ messages }}'"], "chat_template: None -> '"),
        (["islands.members.west.store=far"], [], "is to keep its rollouts out of the shared store"),
    ],
)
def test_critics_lora_layers_rosters_and_steps_must_agree(ours, theirs, named):
    with syncer(*ours), pytest.raises(UserError, match=named):
        Membership(member_config(config(*theirs), "west"))


def test_a_users_filter_counts_by_its_source_and_not_its_place():
    for name, verdict in [("a", "keep"), ("b", "keep"), ("c", "skip")]:
        Path(f"{name}.py").write_text(f"def check(group):\n    return {verdict!r}")
    a, b, c = (contracts(f"envs.0.filters=['{name}.py:check']") for name in "abc")
    assert a.sha256 == b.sha256 and c.differences(a)[0].startswith("envs.0.filters.0.function")


def test_the_launcher_refuses_members_whose_envs_learn_differently():
    second = "[[envs]]\nname = 'more'\ndata = 'a.csv'\nrewards = ['similarity']\nalgorithm.type = 'rloo'"
    Path("config.toml").write_text(Path("config.toml").read_text() + second)
    with pytest.raises(UserError, match=r"'a' -> 'b' differ in envs.0.algorithm.type: 'grpo' -> 'rloo'"):
        contracts("islands.members=[{name = 'a', envs = ['letters']}, {name = 'b', envs = ['more']}]")


@pytest.mark.parametrize(
    ("plain", "respelt"),
    [
        (
            [],
            [
                "islands.members=[{name = 'west', pool = 'x'}, 'east']",
                "islands.outer.lr=1",
                "islands.wait_minutes=3",
            ],
        ),
        ([], ["loss={type = 'ipo', epsilon = 0.30}", "envs.0.sampling.temperature=1.0", "refill_slots=9"]),
        ([], ["envs.0.algorithm={type = 'custom', import_path = 'skerry.algorithms.grpo:Grpo'}"]),
        ([], ["envs.0.filters=[{function = 'skerry.envs.filters:zero_advantage', name = 'idle'}]"]),
        (
            ["loss={type = 'cispo', cap = 2}"],
            ["loss={type = 'custom', import_path = 'skerry.algorithms.losses:cispo'}", "loss.args.cap=2.0"],
        ),
        (
            ["envs.0.filters=[{function = 'reward_range', args = {high = 1}}, 'truncated']"],
            [
                "envs.0.filters=[{args = {high = 1.0}, function = 'reward_range'}, {function = 'truncated'}]",
                "envs.0.filters.1.args.max_share=0",
            ],
        ),
        (SAO, ["envs.0.algorithm={type = 'custom', import_path = 'skerry.algorithms:Sao'}"]),
        (["islands.mode=dense"], ["islands.sync_every=1"]),
        (
            ["islands.mode=decoupled"],
            ["islands.mode=decoupled", "islands.fragments=4", "islands.members=['x']"],
        ),
        (
            ["lora.rank=4"],
            ["lora={alpha = 8, rank = 4}", f"lora.target_modules={LAYERS}"],
        ),
        (SAO, [*SAO, "envs.0.algorithm.critic={reward_range = [0, 1], bins = 51}", "loss.type=sao"]),
    ],
)
def test_respelling_changes_no_hash(plain, respelt):
    assert contracts(*plain) == contracts(*respelt) and contracts(*plain).sha256 == contracts(*respelt).sha256


def test_a_secrlenv_islands_hash_is_the_launchers(monkeypatch):
    monkeypatch.setenv("SECRLENV_KEY", "k" * 32)
    env = ["envs.0.rewards=null", "envs.0.environment={type = 'secrlenv', task_column = 'answer'}"]
    env += [f"model={save_model(Path('roomy'), max_position_embeddings=2048)}"]
    launcher = contracts(*env, "envs.0.environment.url=http://127.0.0.1:1")
    spelt_out = ["envs.0.environment.url=http://127.0.0.1:2", "envs.0.filters=['secrlenv_group_check']"]
    bound = Plan(member_config(config(*env, *spelt_out, "retry_slots=1"), "east"))
    assert [check.name for check in bound.envs["letters"].filters] == ["secrlenv_group_check"]
    assert algorithm_spec(bound.config).sha256 == launcher.spec.sha256 == launcher.session.spec_sha256
    assert launcher.spec.sha256 != contracts().spec.sha256


def test_each_island_has_its_own_seed_and_one_with_a_store_shares_no_text():
    settings = config("islands.members=['east', {name = 'west', store = 'far'}]", "cache=common")
    east, west = (member_config(settings, name) for name in ("east", "west"))
    assert len({settings.seed, east.seed, west.seed}) == 3
    assert (east.store, east.cache, east.mlflow.samples) == (
        str(Path("runs/tiny/islands").absolute()),
        "common",
        16,
    )
    assert (west.store, west.cache, west.mlflow.samples) == (
        str(Path("far/tiny/islands").absolute()),
        None,
        0,
    )


def test_only_an_island_may_train_a_private_env_and_check_leaves_it_to_its_site(caplog):
    settings = config(
        "islands.members=[{name = 'west', store = 'far', envs = ['letters']}]",
        "envs.0.data=/elsewhere/tasks.csv",
    )
    with (
        pytest.raises(UserError, match="'letters' belongs to an island"),
        open_run(settings, None, None, print),
    ):
        pass
    report = check_config(settings)
    assert (report.envs, report.spec_sha256) == ([], contracts().spec.sha256) and "not checked" in caplog.text
    with pytest.raises(UserError, match="only 20 tensors"):
        check_config(config("islands={mode = 'decoupled', fragments = 99}"))


@pytest.mark.parametrize("island", [[], ["island=east"]])
def test_deploying_uploads_no_private_file_or_prompt(prefect, island):
    Path("far.csv").write_text("prompt\nWhisper")
    second = "[[envs]]\nname = 'far'\ndata = 'far.csv'\nrewards = ['similarity']"
    Path("config.toml").write_text(Path("config.toml").read_text() + second)
    own = [*island, "islands.members.east.envs=['letters']", "islands.members.west.store=site"]
    with pytest.raises(UserError, match="the system_prompt of the private env 'far'"):
        deploy(config(*own, "envs.far.system_prompt=Whisper"))
    deploy(config(*own))
    uploaded = b"".join(file.read_bytes() for file in Path("runs").rglob("*") if file.is_file())
    assert b"Say 1" in uploaded and b"Whisper" not in uploaded
    assert prefect.read_deployment_by_name("train/tiny-east" if island else "islands/tiny")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("island=north", r"island 'north' is not one of islands.members \(east, west\)"),
        ("islands.members=[{name = 'a', envs = ['leters']}]", "names the env 'leters'"),
        ("islands.members=['a', 'a']", "two members are named 'a'"),
        ("islands.quorum=1", "quorum needs mode = 'decoupled'"),
        ("islands={mode = 'dense', sync_every = 2}", "dense syncs at every step"),
        ("islands={mode = 'decoupled', fragments = 99}", "only 20 tensors are trained"),
        ("islands.sync_evry=2", "Did you mean 'islands.sync_every'"),
    ],
)
def test_settings_that_cannot_work_are_named(override, message):
    with pytest.raises(UserError, match=message):
        contracts(override)
