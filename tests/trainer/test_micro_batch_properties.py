import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from properties import seeded
from tiny import make_module, make_policy, reference_logprobs

from skerry.episodes import Sample
from skerry.model.tree import PrefixTree, split_into_trees
from skerry.trainer.layout import OneRank

# Few tokens, so that sequences often share a start, are the start of another, or are the same.
sequences = st.lists(st.integers(0, 2), min_size=1, max_size=7).map(tuple)
samples = st.builds(Sample, sequences, sequences.map(list), st.just([]), st.sampled_from([0.7, 1.0]))


def prefixes(members):
    return {sequence[: n + 1] for sequence in members for n in range(len(sequence))}


@seeded(150)
@given(members=st.lists(sequences, min_size=1, max_size=12))
def test_a_tree_has_one_node_for_each_prefix_and_a_node_sees_only_its_own(members):
    tree = PrefixTree(members)
    assert len(tree.ids) == len(prefixes(members))
    for sequence, path in zip(members, tree.paths, strict=True):
        assert [(tree.positions[node], tree.ids[node]) for node in path] == list(enumerate(sequence))
        for depth, node in enumerate(path):
            assert [j for j in range(len(tree.ids)) if j <= node < tree.ends[j]] == list(path[: depth + 1])


@seeded(300)
@given(members=st.lists(sequences, max_size=15), limit=st.integers(1, 30))
def test_parts_hold_each_sequence_once_within_the_limit_or_twice_a_shared_start(members, limit):
    parts = split_into_trees(members, limit)
    assert sorted(index for part in parts for index in part) == list(range(len(members)))
    for part in ({members[index] for index in part} for part in parts):
        common = len(set.intersection(*(prefixes([sequence]) for sequence in part)))
        assert len(part) == 1 or len(prefixes(part)) <= max(limit, common + min(common, limit))
    assert len(parts) <= 1 or len(prefixes(members)) > limit


@pytest.fixture(scope="module")
def models():
    return make_policy(vocab_size=12), make_module(vocab_size=12)


@seeded(40)
@given(step=st.lists(samples, min_size=1, max_size=8), limit=st.integers(1, 40))
def test_micro_batches_give_each_sample_its_own_logprobs_once(models, step, limit):
    (policy, stock), layout = models, OneRank()
    batches = layout.micro_batches(policy, step, limit)
    assert sorted(id(sample) for batch in batches for sample in batch) == sorted(map(id, step))
    with torch.no_grad():
        for batch in batches:
            expected = [reference_logprobs(stock, s.prompt, s.completion, s.temperature) for s in batch]
            torch.testing.assert_close(
                layout.logprobs(policy, batch)[0], torch.cat(expected), atol=1e-4, rtol=0
            )
