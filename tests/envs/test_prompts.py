import pytest

from skerry.config.env import RendererConfig
from skerry.data.task_set import TaskSet
from skerry.envs.prompts import drop_unfit_prompts
from skerry.episodes import Task
from skerry.model.renderer import Renderer
from skerry.model.source import find_model


@pytest.fixture
def renderer(model):
    return Renderer(find_model(str(model)), RendererConfig(), "Be brief.")


@pytest.fixture
def tokenized(renderer, monkeypatch):
    """The length of each text that reaches the tokenizer."""
    lengths, tokenize = [], renderer._tokenize

    def counted(text, **options):
        lengths.append(len(text))
        return tokenize(text, **options)

    monkeypatch.setattr(renderer, "_tokenize", counted)
    return lengths


def tasks_of(prompts):
    return TaskSet("t.jsonl", [Task(prompt, {}, f"line {n}") for n, prompt in enumerate(prompts, 1)], {})


def chat(*texts):
    return [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize("form", [str, chat])
def test_a_huge_prompt_is_skipped_on_the_evidence_of_its_start(renderer, tokenized, form):
    tasks = tasks_of(map(form, ["a", "word " * 2_000_000, "b"]))
    without = drop_unfit_prompts(tasks_of(map(form, "ab")), renderer, 512, 12)
    assert drop_unfit_prompts(tasks, renderer, 512, 12) == (1, without.longest)
    assert [task.place for task in tasks.tasks] == ["line 1", "line 3"]
    assert max(tokenized) == 32 * 500


def test_a_large_file_of_chats_keeps_exactly_those_that_fit_and_tokenizes_few(renderer, tokenized):
    near_the_limit = [chat(*["x" * size] * turns) for turns in (1, 3) for size in range(100, 520, 5)]
    fitting = [prompt for prompt in near_the_limit if len(renderer.encode(prompt)) <= 500]
    short = [chat(f"Say {n}") for n in range(10_000)]
    tasks = tasks_of(short + near_the_limit)
    fit = drop_unfit_prompts(tasks, renderer, 512, 12)
    assert fit.skipped == len(near_the_limit) - len(fitting)
    assert len(tokenized) < 400
    assert max(len(renderer.encode(prompt)) for prompt in fitting) + 12 <= fit.longest <= 512
    assert [task.prompt for task in tasks.tasks] == short + fitting


def test_prompts_that_spell_a_special_token_are_counted_anywhere_in_a_file(renderer, caplog):
    prompts = ["a"] * 2500
    prompts[1200], prompts[2499] = "Say <|end|>", chat("</s>")
    drop_unfit_prompts(tasks_of(prompts), renderer, 512, 12)
    assert "2 prompts in t.jsonl spell a special token (first: line 1201)" in caplog.text
