"""The permutation and the interleave. Checkpoints depend on the golden values: never change them."""

import numpy as np
import pytest

from reader.ordering.interleave import interleave
from reader.ordering.permutation import permute


@pytest.mark.parametrize("power", range(19))
def test_the_permutation_is_a_bijection_around_powers_of_two(power):
    for size in {max(1, (1 << power) + step) for step in (-1, 0, 1)}:
        assert np.array_equal(np.sort(permute(np.arange(size), size, f"{power}")), np.arange(size))


def test_golden_values():
    assert permute(np.arange(10), 10, "0/0/0").tolist() == [3, 6, 5, 9, 8, 1, 0, 2, 7, 4]
    assert permute(np.arange(3), 7_324_218_750, "1/2/0").tolist() == [1917055656, 1490947823, 3847887283]


def test_every_row_is_about_as_likely_in_every_place():
    counts = sum(np.eye(7)[permute(np.arange(7), 7, str(key))] for key in range(2100))
    assert counts.min() > 230
    assert counts.max() < 370


def test_any_stretch_of_the_interleave_continues_the_one_before_and_meets_the_shares():
    rng = np.random.default_rng(0)
    for _ in range(30):
        shares, start = rng.integers(1, 1 << 30, rng.integers(1, 17)).tolist(), int(rng.integers(1 << 45))
        first, second = (list(interleave(shares, at, 500)) for at in (start, start + 500))
        assert sorted(np.concatenate([slots for *_, slots in first]).tolist()) == list(range(500))
        assert [before + len(slots) for _, before, slots in first] == [before for _, before, _ in second]
        assert all(abs(len(slots) - 500 * shares[n] / sum(shares)) <= 4 for n, _, slots in first)
