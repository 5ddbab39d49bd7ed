from pathlib import Path

import pytest

from skerry.config.load import RECIPES, load_config
from skerry.errors import UserError


def test_file_then_variables_then_overrides(project, monkeypatch):
    monkeypatch.setenv("SKERRY_STEPS", "7")
    monkeypatch.setenv("SKERRY_OPTIMIZER__LR", "0.5")
    monkeypatch.setenv("SKERRY_ENVS__0__RATIO", "2")
    monkeypatch.setenv("SKERRY_SERVICE_HOST", "set by Kubernetes")
    config = load_config("config.toml", ["steps=9", "optimizer.clip=2"])
    assert (config.steps, config.group_size, config.seed, config.envs[0].ratio) == (9, 4, 0, 2)
    assert (config.optimizer.lr, config.optimizer.clip) == (0.5, 2)


def test_overrides_reach_into_lists_and_keep_text_as_text(project):
    config = load_config(
        "config.toml",
        [
            "name=1e3",
            "envs.letters.prompt_template={prompt} = ?",
            "envs.0.rewards.letters.weight=0.5",
            "envs.0.eval_data=null",
            "envs.0.renderer_config.template_kwargs.enable_thinking=False",
            "envs.0.renderer_config.chat_template=false",
            "optimizer={clip = 3}",
        ],
    )
    (env,) = config.envs
    assert (config.name, env.prompt_template, env.eval_data) == ("1e3", "{prompt} = ?", None)
    assert (env.rewards[0].name, env.rewards[0].weight) == ("letters", 0.5)
    assert env.renderer_config.template_kwargs == {"enable_thinking": False}
    assert env.renderer_config.chat_template is False
    assert (config.optimizer.lr, config.optimizer.clip) == (1e-2, 3)


def test_a_files_paths_are_relative_to_it_and_an_overrides_to_the_working_directory(project, monkeypatch):
    (project / "elsewhere").mkdir()
    monkeypatch.chdir(project / "elsewhere")
    Path("train.jsonl").touch()
    (env,) = load_config("../config.toml", ["envs.0.eval_data=train.jsonl"]).envs
    assert (env.data, env.eval_data) == (f"{project}/train.jsonl", f"{project}/elsewhere/train.jsonl")
    assert env.rewards[0].function == f"{project}/rewards.py:letters"


def test_a_file_saved_on_windows_is_the_same_config(project):
    Path("windows.toml").write_text(Path("config.toml").read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_config("windows.toml") == load_config("config.toml")


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPES.glob("*.toml")))
def test_recipes_load_by_name(recipe):
    assert load_config(recipe).name == recipe


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stpes=3", "unknown key 'stpes'. Did you mean 'steps'?"),
        ("lr=1", "Did you mean 'optimizer.lr'?"),
        ("optimizer.learning_rate=1", "Did you mean 'optimizer.lr'?"),
        ("envs.0.reward=x", "unknown key 'envs.0.reward'. Did you mean 'envs.rewards'?"),
        ("envs.0.data={hub = 'a/b', splt = 'x'}", "Did you mean 'envs.data.split'?"),
        ("envs.0.rewards.0.wieght=2", "Did you mean 'envs.rewards.weight'?"),
        ("envs.3.ratio=1", "'3' is not an index or a name in that list (letters)"),
        ("steps=many", "steps: Input should be a valid integer"),
        ("optimizer.lr=nan", "optimizer.lr: Input should be a finite number"),
        ("sampling=null", "sampling.max_tokens is required"),
        ("sampling.temperature=0", "sampling.temperature: Input should be greater than 0"),
        ("group_size=1", "group_size must be at least 2"),
        ("name=../up", "name: use up to 100 letters"),
        ("envs.0.algorithm.type=ppo", "ppo"),
        ("envs.0.rewards=['similarity', 'similarity']", "two rewards are named 'similarity'"),
        ("optimizer.betas=[]", "optimizer.betas.0 is required"),
        ("envs.0.rewards=[]", "grpo needs `rewards`"),
        ("sampling.source.model=big", "grpo needs samples from the live policy"),
        ("envs.0.algorithm.type=opd", "envs.0.algorithm.teacher is required"),
        ("loss={type = 'clip', epsilon = 1}", "'loss.epsilon'. It belongs to another `type`"),
        ("eval.samples=4", "need a temperature"),
        ("inference={type = 'vllm', urls = ['http://me:secret@localhost']}", "use api_key_env"),
        (
            "envs.0.rewards=[{function = 'similarity', on_error = false}]",
            "on_error must be a number, not false",
        ),
        ('envs.0.system_prompt="Use \\boxed{}"', r"system_prompt: the value has \b between double quotes"),
        ("envs.0.system_prompt=caf\udce9", "envs.0.system_prompt is not UTF-8 text"),
        ("group_size=1000000000", "group_size may be at most 100,000"),
        (f"steps={10**400}", "steps may be at most 9,223,372,036,854,775,807"),
        (f"envs.0.rewards.0.args.n={'9' * 4301}", "more than 4,300 digits"),
        (f"envs.0.rewards.0.args.n={'[' * 5000}", "nested more than 100 deep"),
        (f"envs.0.rewards.0.args{'.a' * 5000}=1", "nested more than 100 deep"),
        ("steps", "--set needs KEY=VALUE"),
    ],
    ids=lambda value: ascii(value[:50]),
)
def test_a_slip_is_named(project, override, message):
    with pytest.raises(UserError) as caught:
        load_config("config.toml", [override])
    assert message in str(caught.value)


@pytest.mark.parametrize("variable", ["SKERRY_STEP", "SKERRY_OPTIMIZER_LR"])
def test_a_misspelt_variable_is_named(project, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(UserError, match=variable):
        load_config("config.toml")


def test_broken_toml_names_the_line(project):
    Path("config.toml").write_text("name = 'x'\nsteps = \n")
    with pytest.raises(UserError, match=r"config.toml .* line 2"):
        load_config("config.toml")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (r'system_prompt = "Use \boxed{}"', r"envs.0.system_prompt has \b between double quotes"),
        (r'prompt_template = "\frac{{1}}{{2}} of {prompt}"', r"envs.0.prompt_template has \f between"),
        ("ratio =\u00a02", "column 8); the character there is NO-BREAK SPACE"),
        ("system_prompt = \u201cHi\u201d", "the character there is LEFT DOUBLE QUOTATION MARK"),
        ("ratio = true", "envs.0.ratio must be a number, not true"),
        (f"ratio = {'9' * 4301}", "a whole number has more than 4,300 digits"),
        (f"ratio = 0x{'f' * 4000}", "a whole number has more than 4,300 digits"),
        (f"ratio = {'[' * 200}{']' * 200}", "nested more than 100 deep"),
        (f"ratio = {'{a = ' * 5000}", "nested more than 100 deep"),
        (f"{'a.' * 200_000}a = 1", "nested more than 100 deep"),
        ("#" * 5_000_000, "a config may have 5,000,000"),
    ],
    ids=lambda value: value[:30],
)
def test_a_line_that_would_be_misread_or_is_beyond_the_limits_is_named(project, line, message):
    Path("config.toml").write_text(Path("config.toml").read_text() + line)
    with pytest.raises(UserError) as caught:
        load_config("config.toml")
    assert "config.toml" in str(caught.value) and message in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"steps": 1, "steps": 2}', "'steps' twice"), ("[]", "not an object of settings")],
)
def test_a_json_config_is_one_object_with_each_key_once(project, content, message):
    Path("config.json").write_text(content)
    with pytest.raises(UserError, match=message):
        load_config("config.json")


def test_a_dict_that_holds_itself_or_has_a_number_for_a_key_is_refused():
    values = {}
    values["sampling"] = values
    with pytest.raises(UserError, match="nested more than 100 deep"):
        load_config(values)
    with pytest.raises(UserError, match="a key must be text, not 0"):
        load_config("quickstart", {"sampling": {0: 1}})


@pytest.mark.parametrize(
    ("stem", "name"), [("words (1)", "words-1"), ("~v1.2_b", "v1.2_b"), ("cafe\u0301 copy", "café-copy")]
)
def test_any_files_name_gives_a_runs_name(project, stem, name):
    Path(f"{stem}.toml").write_text(Path("config.toml").read_text().replace('name = "tiny"', ""))
    assert load_config(f"{stem}.toml").name == name


def test_restoring_a_default_inside_an_absent_table_does_not_add_the_table(project):
    assert load_config("config.toml", ["lora.rank=null"]).lora is None


def test_a_merged_table_of_the_users_own_keys_keeps_their_dots(project):
    tables = [f"placement.trainer.job_variables={{ '{key}' = 1 }}" for key in ("cpu", "nvidia.com/gpu")]
    assert load_config("config.toml", tables).placement.trainer.job_variables == {
        "cpu": 1,
        "nvidia.com/gpu": 1,
    }


def test_an_override_reaches_into_an_environment_that_is_only_named(project):
    (env,) = load_config(
        "config.toml", ["envs.0.environment=games:Go", "envs.0.environment.args.size=9"]
    ).envs
    assert (env.environment.import_path, env.environment.args) == ("games:Go", {"size": 9})


def test_lora_raises_the_default_rate_and_vllm_refuses_top_p_alone(project):
    rates = [
        load_config("config.toml", ["optimizer=null", *more]).optimizer.lr for more in ([], ["lora.rank=8"])
    ]
    assert rates == [1e-6, 1e-5]
    with pytest.raises(UserError, match="vLLM cannot say which tokens top_p kept"):
        load_config("config.toml", ["inference.type=vllm", "sampling.top_p=0.9"])
