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
        ("steps", "--set needs KEY=VALUE"),
    ],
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


def test_lora_raises_the_default_rate_and_vllm_refuses_top_p_alone(project):
    rates = [
        load_config("config.toml", ["optimizer=null", *more]).optimizer.lr for more in ([], ["lora.rank=8"])
    ]
    assert rates == [1e-6, 1e-5]
    with pytest.raises(UserError, match="vLLM cannot say which tokens top_p kept"):
        load_config("config.toml", ["inference.type=vllm", "sampling.top_p=0.9"])
