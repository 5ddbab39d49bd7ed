import json
import os
from pathlib import Path

import pytest

from skerry.rewards import exact_match, format_regex, math_answer, similarity

WORKED = "She has 3 + 4 = <<3+4=7>>7 boxes, so 7 * 200 = 1,400 clips.\n#### 1,400"


@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        (WORKED, WORKED, 1),
        ("The total is 1400.", WORKED, 1),
        (r"So \boxed{1,400} clips, from 7 boxes.", WORKED, 1),
        ("#### 1400\nThat took 3 steps.", WORKED, 1),
        ("#### $1,400 in all", "1400", 1),
        ("#### Step 1\nWe get 7 boxes, so there are 1400", "1400", 1),
        ("1400 is wrong.\n#### 1300", WORKED, 0),
        ("It falls to -3", "#### -3", 1),
        ("It falls to 3", "#### -3", 0),
        ("#### -1,234.50", -1234.5, 1),
        ("#### 18%", "18", 1),
        (r"\boxed{\frac{1}{2}}", "0.5", 1),
        (r"\boxed{2\pi}", r"2\pi", 1),
        (r"\boxed{2}", r"2\pi", 0),
        ("0.00001", 1e-5, 1),
        ("3 + 4 = 7", 7, 1),
        ("7", "007", 1),
        ("", "7", 0),
        ("#### 1. Find the total\nThe answer is 72.", "72", 1),
        ("#### 1. Find the total\nThe answer is 72.", "1", 0),
        ("#### Day 1:\nThe final answer is 72", "72", 1),
        ("#### Answer: 72\nIt took 3 steps", "72", 1),
        ("#### 72 clips in 2 months", "72", 1),
        ("#### 72 (48 + 24)", "72", 1),
        (r"\boxed{3}. Wait, that is wrong: \boxed{4}", "4", 1),
        (r"\boxed{3}. Wait, that is wrong: \boxed{4}", "3", 0),
        (r"\boxed{\{1, 2\}}", r"\{2, 1\}", 1),
        ("**72**", "72", 1),
        ("The answer is -$5.", "-5", 1),
        (r"<think>Perhaps \boxed{7}", "7", 0),
        (r"<think>Perhaps \boxed{7}</think>It is 8", "7", 0),
        (r"<think>Perhaps 8</think>It is 7", "7", 1),
        ([{"role": "assistant", "content": "7"}], 7, 1),
        ("7", "no answer here", None),
    ],
)
def test_math_answer(completion, answer, score):
    assert math_answer(completions=[completion], answer=[answer]) == [score]


def test_math_answer_takes_nothing_from_unfinished_text():
    texts = ["So far we have 7", r"\boxed{7}, because"]
    assert math_answer(texts, ["7", "7"], truncated=[True, True]) == [0, 1]
    unfinished = [r"I will use \boxed{}. So far 7 and", r"first 7, then \boxed{"]
    assert math_answer(unfinished, ["7", "7"], truncated=[True, True]) == [0, 0]
    assert math_answer(texts, ["7", "7"], rendered_prompts=["assistant:<think>\n"] * 2) == [0, 0]


def test_text_rewards():
    assert exact_match([" 007\n", "7", "7"], ["007", "007", 7]) == [1, 0, 1]
    assert similarity(["abcd", "abxy", ""], ["abcd"] * 3) == [1, 0.5, 0]
    assert format_regex(["<a>1\n2</a>", "so <a>1</a>"], pattern="<a>.*</a>") == [1, 0]


@pytest.mark.parametrize(
    "final", ["0", "7", "18", "-3", "-10", "1000", "2,125", "114,200", "1,450,000", "109200000"]
)
@pytest.mark.parametrize(
    "steps",
    [
        "He pays 3 * $2.50 = $<<3*2.5=7.5>>7.50 a day.\nSo in all he pays ${}.",
        "First, 25% of 80 is 80 x .25 = <<80*.25=20>>20\nThat leaves 1/2 * (80 - 20) = <<1/2*(80-20)=30>>30",
        "Her age: 2x + 4 = 3*x - 6, so x = <<10=10>>10.\nThe answer is \u20ac{} \u2013 that\u2019s all",
    ],
)
def test_a_worked_solution_in_gsm8ks_form_scores_one_against_itself_and_only_against_itself(steps, final):
    solution = f"{steps.format(final)}\n#### {final}"
    completions = [
        solution,
        f"{solution}\nI checked it 2 times.",
        rf"\boxed{{{final.replace(',', '')}}}",
        solution,
    ]
    assert math_answer(completions, [solution, solution, solution, "#### 41"]) == [1, 1, 1, 0]


@pytest.mark.slow
@pytest.mark.skipif("TEST_GSM8K" not in os.environ, reason="set TEST_GSM8K to GSM8K's train.jsonl")
def test_every_gsm8k_reference_solution_scores_one():
    lines = Path(os.environ["TEST_GSM8K"]).read_bytes().splitlines()
    solutions = [json.loads(line)["answer"] for line in lines]
    assert math_answer(solutions, solutions) == [1] * 7473
