import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from worldprobe.analysis.geometry import (
    centred,
    cosine,
    frame_margin,
    frame_scores,
    in_majority,
    principal_components,
    variance_explained,
)


def noise(*shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


AXES = torch.linalg.qr(noise(40, 3)).Q.T
FRAME = torch.stack([AXES, -AXES], dim=1).flatten(0, 1)


def test_the_pca_is_scikit_learns():
    vectors = noise(6, 40) + 3
    reference = PCA(3).fit(vectors.numpy())
    np.testing.assert_allclose(principal_components(vectors, 3)[0].abs(), abs(reference.transform(vectors.numpy())))
    assert variance_explained(vectors, 3) == pytest.approx(reference.explained_variance_ratio_.sum())


def test_a_frame_scores_one_under_its_own_pairing_alone():
    scores = frame_scores(FRAME)
    assert len(scores) == 15
    assert scores[0] == pytest.approx(1)
    assert scores[1:].max() < 1e-9
    assert frame_margin(FRAME) == pytest.approx(1)
    assert frame_margin(FRAME[[0, 2, 1, 3, 4, 5]]) == 0


def test_opposed_pairs_on_slanted_axes_are_no_frame():
    slanted = torch.stack([AXES[0], AXES[0] + AXES[1] / 5, AXES[2]])
    assert frame_margin(torch.stack([slanted, -slanted], dim=1).flatten(0, 1)) < 0.05


def test_random_vectors_are_seldom_a_frame():
    assert (frame_margin(noise(2000, 6, 64)) > 0.4).float().mean() < 0.02


def test_rounding_gives_equal_vectors_no_direction():
    rest = centred((noise(40) * 100 + noise(6, 40) * 1e-6).float())
    assert not cosine(rest[0], rest[1]).any()


def test_purity_finds_planted_clusters_and_no_others():
    labels = torch.arange(240) % 6
    assert in_majority(FRAME[labels] + noise(240, 40) / 20, labels, 6, seed=0).all()
    assert in_majority(noise(240, 3), labels, 6, seed=0).float().mean() < 0.35
