import random

import pytest

from skerry.model.tree import PrefixTree, shared_length, split_into_trees


def random_sequences(seed):
    draw = random.Random(seed)
    return [tuple(draw.choices(range(3), k=draw.randint(1, 9))) for _ in range(40)]


@pytest.mark.parametrize("seed", range(5))
def test_a_node_is_a_distinct_prefix_and_descends_from_its_own_prefixes_only(seed):
    sequences = random_sequences(seed)
    tree = PrefixTree(sequences)
    assert len(tree.ids) == len({s[: n + 1] for s in sequences for n in range(len(s))})
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert [(tree.positions[node], tree.ids[node]) for node in path] == list(enumerate(sequence))
        assert [j for j in range(len(tree.ids)) if j <= path[-1] < tree.ends[j]] == list(path)


@pytest.mark.parametrize("limit", [1, 10, 25, 1000])
def test_parts_hold_each_sequence_once_within_the_limit(limit):
    sequences = random_sequences(0)
    parts = split_into_trees(sequences, limit)
    assert sorted(index for part in parts for index in part) == list(range(40))
    for members in ([sequences[index] for index in part] for part in parts):
        common = shared_length(min(members), max(members))
        assert len(PrefixTree(members).ids) <= max(limit, 2 * common) or len(set(members)) == 1


def groups(prompt_lengths, group_size, completion_length):
    return [
        (*[group] * length, *[member] * completion_length)
        for group, length in enumerate(prompt_lengths)
        for member in range(group_size)
    ]


@pytest.mark.parametrize(
    ("sequences", "limit", "sizes"),
    [
        (groups([1000], 8, 32), 768, [1256]),
        (groups([1000], 8, 192), 768, [1768, 1768]),
        (groups([100] * 4, 8, 25), 768, [600, 600]),
        (groups([1000], 3, 32), 1, [1032] * 3),
        ([], 768, []),
    ],
    ids=["a long prompt runs once", "or once for each limit", "cuts lie between groups", "one each", "none"],
)
def test_little_is_computed_twice(sequences, limit, sizes):
    parts = split_into_trees(sequences, limit)
    assert [len(PrefixTree([sequences[index] for index in part]).ids) for part in parts] == sizes
