import pytest
from tiny import (
    count_tokens,
    generate,
    make_module,
    make_samples,
    make_trainer,
    reference_logprobs,
    save_model,
)

from skerry.config.schema import RendererConfig, TrainerConfig
from skerry.episodes import Request
from skerry.model.policy import load_policy
from skerry.model.renderer import Renderer
from skerry.model.source import find_model
from skerry.model.transcript import Transcript


def test_ids_that_a_padded_output_layer_samples_are_decoded_scored_and_read_in_the_next_turn(tmp_path):
    source = find_model(str(save_model(tmp_path, vocab_size=512)))
    policy, renderer = load_policy(source, TrainerConfig()), Renderer(source, RendererConfig(), None)
    transcript = Transcript(renderer.for_turns(), [{"role": "user", "content": "Hi"}])
    first = Request(transcript.prompt().ids, 16, 1.0, seed=0)
    (completion,) = generate(policy, [first])
    known = [token for token in completion.ids if token < len(source.tokenizer)]
    assert 0 < len(known) < len(completion.ids)
    assert renderer.decode(completion) == source.tokenizer.decode(known, skip_special_tokens=True)

    transcript.say(completion)
    transcript.hear([{"role": "user", "content": "Go on"}])
    second = Request(transcript.prompt().ids, 16, 1.0, seed=1)
    assert second.prompt[: len(first.prompt) + len(completion.ids)] == (*first.prompt, *completion.ids)
    samples = make_samples(policy, [first, second])
    for sample in samples:
        expected = reference_logprobs(make_module(vocab_size=512), sample.prompt, sample.completion)
        assert sample.sampler_logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert make_trainer(policy).backward(samples, count_tokens(samples))["mismatch_kl"] < 1e-6
