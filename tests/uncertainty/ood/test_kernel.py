from typing import NamedTuple

import pytest
import torch
from torch.nn.functional import normalize, one_hot
from torch.testing import assert_close

from demur.uncertainty.ood import kernel, pixels
from demur.uncertainty.ood.blanks import BLANK_SCORE
from demur.uncertainty.ood.fitting import FamiliarImages, fit_kernel_score

WIDTHS = (40, 60, 100)
CLASS_MEANS = torch.randn(3, sum(WIDTHS), generator=torch.Generator().manual_seed(0))


class Images(NamedTuple):
    thumbnail: torch.Tensor
    taps: torch.Tensor
    tap_widths: tuple[int, ...] = WIDTHS


def draw(count):
    """Images of three classes, which take turns."""
    taps = CLASS_MEANS[torch.arange(count) % 3] + torch.randn(count, sum(WIDTHS))
    return Images(255 * torch.rand(count, 1, 16), taps)


def nudged(images, rows):
    taps = images.taps[rows]
    return Images(images.thumbnail[rows], taps + 0.02 * torch.randn_like(taps))


def fit(images, groups, classes, tiny):
    familiar = FamiliarImages(images, groups, classes, nudged(images, torch.arange(30)))
    stand_ins = Images(255 * torch.rand(60, 1, 16), torch.randn(60, sum(WIDTHS)))
    return fit_kernel_score(familiar, stand_ins, None, None, tiny)


def dense_score(score, images, tiny):
    """The score as its module describes it, with the metric as a matrix, in float64."""
    taps = list(images.taps.double().split(WIDTHS, 1))
    if tiny:
        cells = images.thumbnail.double().flatten(1)
        taps.insert(0, cells - cells.amin(1, keepdim=True))
    shares = score.embedding.shares.double()
    parts = [share.sqrt() * normalize(tap) for share, tap in zip(shares, taps, strict=True)]
    units = torch.cat(parts, 1)

    vectors = score.signals.vectors
    basis = score.signals.basis.double() if tiny else torch.eye(units.shape[1]).double()
    # Stored vectors are at unit length in the subspace. A new one loses what lies off it.
    stored = normalize(vectors.joined().double() @ basis)
    familiar = stored[: len(vectors.familiar)]
    coordinates = units @ basis
    directions = score.signals.directions.double()
    metric = torch.eye(len(directions)) - directions @ directions.T

    def distances(these, those):
        these_lengths = (1 - (these @ directions).square().sum(1)).sqrt()
        those_lengths = (those @ metric @ those.T).diag().sqrt()
        return 1 - these @ metric @ those.T / torch.outer(these_lengths, those_lengths)

    def to_nearest(rows):
        return rows.sort(1).values[:, : kernel._NEIGHBOURS].mean(1)

    among = distances(familiar, familiar)
    other_fold = vectors.folds[:, None] != vectors.folds
    reach = to_nearest(torch.where(other_fold, among, 1)) ** kernel._REACH_POWER
    neighbours = to_nearest(distances(coordinates, familiar) / reach)

    sharpness = kernel._SHARPNESS / among.mean()
    gram = torch.exp(-sharpness * distances(stored, stored))
    members = one_hot(vectors.classes).double()
    targets = torch.cat([members, members.new_zeros(len(stored) - len(members), members.shape[1])])
    coefficients = torch.linalg.inv(gram + kernel._RIDGE * torch.eye(len(gram))) @ targets
    class_values = torch.exp(-sharpness * distances(coordinates, stored)) @ coefficients

    log_distances = torch.zeros_like(neighbours)
    if tiny:
        log_distances = dense_mahalanobis(units, vectors.familiar.double(), taps[0].shape[1]).log()
    signals = torch.stack([neighbours, -class_values.amax(1), log_distances], 1)
    return torch.maximum(signals * score.weights + score.offsets, score.floors).sum(1)


def dense_mahalanobis(units, familiar, width):
    """Squared distances to a Gaussian over the thumbnails, each at its full range."""
    new, known = (x[:, :width] / x[:, :width].amax(1, keepdim=True) for x in (units, familiar))
    covariance = known.T.cov(correction=0)
    floor = pixels._VARIANCE_FLOOR * covariance.trace() / width
    gaps = new - known.mean(0)
    return (gaps @ torch.linalg.inv(covariance + floor * torch.eye(width)) * gaps).sum(1)


@pytest.mark.parametrize("tiny", [False, True])
def test_the_score_equals_its_dense_form(tiny):
    torch.manual_seed(0)
    score = fit(draw(150), torch.arange(150), torch.arange(150) % 3, tiny).score
    new = draw(20)
    new.taps[10:] = torch.randn(10, sum(WIDTHS))
    assert_close(score(new).double(), dense_score(score, new, tiny), rtol=2e-3, atol=5e-3)


def test_a_blank_frame_is_strange_whatever_its_features():
    torch.manual_seed(0)
    score = fit(draw(150), torch.arange(150), torch.arange(150) % 3, tiny=False).score
    new = draw(5)
    blank = new._replace(thumbnail=torch.full_like(new.thumbnail, 90))
    assert_close(score(blank), score(new) + BLANK_SCORE)


@pytest.mark.parametrize("tiny", [False, True])
def test_near_duplicates_do_not_vouch_for_their_own_group(tiny):
    torch.manual_seed(0)
    things = torch.randperm(600) % 200
    exposures = nudged(draw(200), things)
    new = draw(3000)

    def false_alarms(groups):
        fitted = fit(exposures, groups, things % 3, tiny)
        levels = torch.tensor([0.5, 0.9])
        thresholds = fitted.familiar.quantile(levels)
        return (fitted.score(new)[:, None] > thresholds).float().mean(0).tolist()

    # Two standard errors, for the thresholds of 200 independent images.
    at_median, at_tenth = false_alarms(things)
    assert at_median < 0.5 + 0.07
    assert at_tenth < 0.1 + 0.04
    _, without_groups = false_alarms(torch.arange(600))
    assert without_groups > 0.2
