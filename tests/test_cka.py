import itertools

import pytest
import torch

from voicegraft.methods.prime_speech.cka import linear_cka


def hsic_by_definition(x, y):
    """The U-statistic itself: a mean over all ordered quadruples of distinct samples."""
    k, m = (x @ x.T).tolist(), (y @ y.T).tolist()
    terms = [k[i][j] * (m[i][j] + m[q][r] - 2 * m[i][q]) for i, j, q, r in itertools.permutations(range(len(x)), 4)]
    return sum(terms) / len(terms)


@pytest.mark.parametrize("seed", range(3))
def test_cka_matches_a_direct_computation(seed):
    torch.manual_seed(seed)
    x = torch.randn(9, 5, dtype=torch.float64) + 3
    y = x @ torch.randn(5, 7, dtype=torch.float64) + torch.randn(9, 7)
    direct = hsic_by_definition(x, y) / (hsic_by_definition(x, x) * hsic_by_definition(y, y)) ** 0.5
    assert linear_cka(x, y) == pytest.approx(direct, abs=1e-8)


def test_cka_is_one_for_a_rotated_copy_and_near_zero_for_wide_noise():
    torch.manual_seed(0)
    x = torch.randn(64, 512)
    assert linear_cka(x, 7 * x @ torch.linalg.qr(torch.randn(512, 512))[0] + 100) == pytest.approx(1, abs=1e-5)
    assert abs(linear_cka(x, torch.randn(64, 512))) < 0.1  # the biased estimator gives about 0.9 here
    assert linear_cka(x, torch.ones(64, 3)) == 0
