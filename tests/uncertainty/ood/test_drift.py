import numpy as np
import pytest
from scipy import stats

from demur.uncertainty.ood.drift import bands


@pytest.mark.parametrize("images", [5, 21, 140, 7000])
def test_bands_share_out_every_p_value(images):
    found = bands(images)
    p_values = np.arange(1, images + 2) / (images + 1)
    counts = np.bincount(np.searchsorted([band.edge for band in found], p_values), minlength=5)
    assert counts / (images + 1) == pytest.approx([band.expected for band in found])
    for band, gaps in zip(found, counts, strict=True):
        quantile = stats.beta.ppf(0.999, gaps, images + 1 - gaps)
        assert band.allowed == pytest.approx(min(1, max(quantile, 1.5 * band.expected)), abs=1e-4)
