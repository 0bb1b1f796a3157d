import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_small.data.batches import IGNORED, rows_at, text_batches
from llama_small.data.shuffle import keyed, permute

seeds = st.integers(0, 2**53 - 1)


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


@given(rows=st.integers(1, 40), seq_len=st.integers(1, 9), batch_size=st.integers(1, 50), seed=seeds)
def test_each_epoch_has_every_token_as_a_target_once(rows, seq_len, batch_size, seed):
    batches = text_batches([np.arange(rows * seq_len + 1)], [1.0], seq_len, batch_size, seed)
    inputs, targets = np.concatenate(
        [batches(step)[:2] for step in range(2 * rows // batch_size + 1)], axis=1
    )
    assert (targets == inputs + 1).all()
    for epoch in (targets[:rows], targets[rows : 2 * rows]):
        assert sorted(epoch.flat) == list(range(1, rows * seq_len + 1))


def test_the_order_follows_seed_and_epoch_but_not_the_batch_size():
    def order(seed, batch_size):
        batches = text_batches([np.arange(61)], [1.0], 1, batch_size, seed)
        return np.concatenate([batches(step).inputs[:, 0] for step in range(120 // batch_size)]).tolist()

    assert order(0, 8) == order(0, 5) != order(1, 5)
    assert order(0, 8)[:60] != order(0, 8)[60:]


@given(length=st.integers(2, 100), seq_len=st.integers(1, 20))
def test_validation_rows_score_every_token_once(length, seq_len):
    targets = rows_at(np.arange(length), np.arange(length + 3), seq_len).targets
    assert targets[targets != IGNORED].tolist() == list(range(1, length))


def test_mixing_gives_each_source_its_share_of_every_batch_and_its_own_epochs():
    batches = text_batches([np.arange(3001), 10_000 + np.arange(101)], [0.75, 0.25], 1, 16, seed=0)
    rows = np.stack([batches(step).inputs[:, 0] for step in range(1000)])
    assert ((rows >= 10_000).sum(axis=1) == 4).all()
    assert (np.bincount(rows[rows < 10_000]) == 4).all()
    assert (np.bincount(rows[rows >= 10_000] - 10_000) == 40).all()
