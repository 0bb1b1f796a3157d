from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_small.data import epochs
from llama_small.data.batches import IGNORED, SequenceOrder, sequences_in_order, text_batches
from llama_small.data.shuffle import keyed, permute

seeds = st.integers(0, 2**53 - 1)


def counting(lengths, first=0):
    """Documents of these lengths, whose tokens are their positions."""
    return epochs.Tokens(first + np.arange(sum(lengths)), np.cumsum([0, *lengths]))


@given(size=st.integers(1, 3000), seed=seeds)
def test_the_shuffle_is_a_permutation(size, seed):
    assert sorted(permute(np.arange(size), size, keyed(seed))) == list(range(size))


@pytest.mark.parametrize("size", [5, 100])
def test_every_place_is_about_as_likely(size):
    draws = 400 * size
    counts = np.bincount(permute(np.zeros(draws, int), size, keyed(np.arange(draws))), minlength=size)
    assert np.abs(counts - 400).max() < 5 * 400**0.5


def test_a_huge_corpus_is_shuffled_throughout():
    places = permute(np.arange(2000), 10**11, keyed(0)) / 10**11
    assert np.histogram(places, 10, (0, 1))[0].min() > 150
    assert abs(np.corrcoef(places[1:], places[:-1])[0, 1]) < 0.1


@given(
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=100),
    seq_len=st.integers(1, 30),
    batch_size=st.integers(1, 50),
    most_ungrouped=st.sampled_from([1, 1000]),
    seed=seeds,
)
def test_an_epoch_is_one_stream_of_whole_documents(lengths, seq_len, batch_size, most_ungrouped, seed):
    tokens = counting([*lengths, seq_len])
    count = (len(tokens.ids) - 1) // seq_len
    with patch.object(epochs, "MOST_UNGROUPED", most_ungrouped):
        batches = text_batches([tokens], [1.0], seq_len, batch_size, seed)
    inputs, targets = np.concatenate(
        [batches(step)[:2] for step in range(2 * count // batch_size + 1)], axis=1
    )
    assert (inputs[:, 1:] == targets[:, :-1]).all()
    ends_document = np.isin(inputs + 1, tokens.bounds)
    assert np.where(ends_document, np.isin(targets, tokens.bounds), targets == inputs + 1).all()
    for epoch in (slice(count), slice(count, 2 * count)):
        assert len(set(targets[epoch].flat)) == count * seq_len
        assert len(set(inputs[epoch].flat) - set(targets[epoch].flat)) == min(
            1, len(tokens.ids) - count * seq_len
        )


@pytest.mark.parametrize("most_ungrouped", [1000, 10_000])
def test_neighbours_in_a_sequence_are_strangers_in_the_file_and_change_with_the_epoch(
    most_ungrouped, monkeypatch
):
    monkeypatch.setattr(epochs, "MOST_UNGROUPED", most_ungrouped)
    batches = text_batches([counting([1] * 6401)], [1.0], 32, 200, seed=0)
    first, second = (
        set(zip(batch.inputs.flat, batch.targets.flat, strict=True)) for batch in map(batches, (0, 1))
    )
    assert abs(np.corrcoef(np.array(list(first)).T)[0, 1]) < 0.05
    assert len(first & second) < 0.03 * len(first)


def test_one_long_document_is_cut_anew_in_each_epoch():
    batches = text_batches([counting([6401])], [1.0], 64, 100, seed=0)
    cuts = [frozenset(batches(epoch).inputs[:, 0]) for epoch in range(5)]
    assert len(frozenset.union(*cuts)) > 400


def test_the_order_follows_seed_and_epoch_but_not_the_batch_size():
    def order(seed, batch_size):
        batches = text_batches([counting([6] * 10 + [1])], [1.0], 1, batch_size, seed)
        return np.concatenate([batches(step).inputs[:, 0] for step in range(120 // batch_size)]).tolist()

    assert order(0, 8) == order(0, 5) != order(1, 5)
    assert order(0, 8)[:60] != order(0, 8)[60:]


@given(length=st.integers(2, 100), seq_len=st.integers(1, 20))
def test_validation_scores_every_token_once(length, seq_len):
    batches = sequences_in_order(np.array_split(np.arange(length), 3), seq_len, 40)
    targets = np.concatenate([batch.targets for batch in batches])
    assert targets[targets != IGNORED].tolist() == list(range(1, length))


def test_mixing_gives_each_source_its_share_of_every_batch_and_its_own_epochs():
    batches = text_batches([counting([3001]), counting([101], first=10_000)], [0.75, 0.25], 1, 16, seed=0)
    drawn = np.stack([batches(step).inputs[:, 0] for step in range(250)])
    assert ((drawn >= 10_000).sum(axis=1) == 4).all()
    assert len(set(drawn[drawn < 10_000])) == 3000
    assert np.bincount(drawn[drawn >= 10_000]).max() == 10


def test_a_source_with_no_share_is_never_drawn():
    assert set(SequenceOrder([5, 0, 5], [1.0, 0.0, 0.0], 20_000, seed=0).at(0)[0]) == {0}
