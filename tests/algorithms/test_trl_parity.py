import asyncio

import torch
from datasets import Dataset
from tiny import EOS, make_module, make_tokenizer, make_trainer
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from skerry.algorithms import build_algorithm
from skerry.algorithms.objective import Objective
from skerry.config.load import load_config
from skerry.episodes import Draw, Episode, Group, Sample, Task
from skerry.model.logprobs import completion_logprobs
from skerry.model.policy import Policy


def test_the_trl_defaults_recipe_gives_trls_own_gradient(tmp_path):
    seen, expected, tokenizer = [], {}, make_tokenizer()

    def reward(prompts, completion_ids, **_):
        scores = [
            1.0 if prompt == "flat" else sum(ids) % 7 / 7
            for prompt, ids in zip(prompts, completion_ids, strict=True)
        ]
        seen.extend(zip(prompts, completion_ids, scores, strict=True))
        return scores

    class KeepGradients(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            expected.update({name: parameter.grad.clone() for name, parameter in model.named_parameters()})

    def module():
        made = make_module()
        made.model.embed_tokens.weight.data[EOS] *= 3  # so that some completions end early
        return made

    arguments = GRPOConfig(
        str(tmp_path), use_cpu=True, bf16=False, max_steps=1, max_completion_length=12, report_to="none",
        gradient_accumulation_steps=3, max_grad_norm=0, save_strategy="no",
    )  # fmt: skip
    data = Dataset.from_dict({"prompt": ["short", "a longer prompt", "flat"]})
    GRPOTrainer(
        module(), reward, arguments, data, processing_class=tokenizer, callbacks=[KeepGradients()]
    ).train()

    recipe, policy, samples = load_config("trl-defaults"), Policy(module(), frozenset([EOS])), []
    for start in range(0, len(seen), recipe.group_size):
        episodes = []
        for prompt, ids, score in seen[start : start + recipe.group_size]:
            samples.append(sample := Sample(tuple(tokenizer.encode(prompt)), list(ids), [], 1.0))
            sample.sampler_logprobs = completion_logprobs(policy, [sample])[0].tolist()
            episodes.append(Episode([sample], "", False, score))
        group = Group(Draw("env", 0, 0), Task("", {}, ""), episodes)
        asyncio.run(build_algorithm(recipe.envs[0].algorithm).group_finished(group))
    trainer = make_trainer(policy, recipe.loss)
    trainer.backward(
        [sample for sample in samples if sample.has_signal], Objective(recipe.loss).count(samples)
    )

    assert len(samples) == 24 and len({len(sample.completion) for sample in samples}) > 1
    found = {name: master.grad for name, master in trainer.optimizer.masters.items()}
    scale = max(grad.abs().max() for grad in expected.values())
    assert scale > 1e-3
    torch.testing.assert_close(found, expected, atol=1e-4 * scale, rtol=0)
    defaults, ours = GRPOConfig(str(tmp_path), use_cpu=True), recipe.optimizer
    assert (ours.lr, ours.weight_decay, ours.clip) == (
        defaults.learning_rate,
        defaults.weight_decay,
        defaults.max_grad_norm,
    )
    assert (ours.schedule, recipe.loss.low) == (defaults.lr_scheduler_type, defaults.epsilon)
    assert recipe.groups_per_step * recipe.group_size == defaults.generation_batch_size
