"""Linear centred kernel alignment, with the unbiased estimator of Song et al. (2012)."""

import torch
from torch import Tensor


def _u_centred_gram(features: Tensor) -> Tensor:
    features = features.double() - features.double().mean(dim=0)
    gram = (features @ features.T).fill_diagonal_(0)
    count = len(gram)
    sums = gram.sum(dim=0)
    centred = gram - (sums[:, None] + sums[None]) / (count - 2) + sums.sum() / ((count - 1) * (count - 2))
    return centred.fill_diagonal_(0)


def linear_cka(first: Tensor, second: Tensor) -> float:
    """Compares two views, [samples, any width], of at least four samples. It gives 0 if either is constant."""
    one = _u_centred_gram(first)
    other = _u_centred_gram(second)
    return float(torch.nan_to_num((one * other).sum() / (one.norm() * other.norm())))
