import re

import pytest

import demur
from demur.errors import DataError
from demur.runtime.features import FeatureExtractor
from demur.system.text import percent_at_least


class LongPartError(Exception):
    pass


@pytest.fixture
def no_long_part(monkeypatch):
    def stream(self, examples, title):
        if title in ("Reading", "Calibrating"):
            raise LongPartError
        return original(self, examples, title)

    original = FeatureExtractor.stream
    monkeypatch.setattr(FeatureExtractor, "stream", stream)


@pytest.mark.parametrize("command", ["export", "calibrate"])
@pytest.mark.parametrize("keyword", ["false_alarm_rate", "max_error", "max_flagged", "max_miss"])
def test_a_rate_beyond_the_counts_is_refused_at_once_with_the_best_in_reach(
    command, keyword, mlp_onnx, mlp_bundle, mnist, tmp_path, no_long_part
):
    def run(rate):
        options = {keyword: {"7": rate} if keyword == "max_miss" else rate}
        if command == "export":
            demur.export_bundle(mlp_onnx, mnist[1000:1200], tmp_path, unseen=True, **options)
        else:
            demur.calibrate_bundle(mlp_bundle, mnist[2000:2200], tmp_path, **options)

    with pytest.raises(DataError, match="It would take about") as refusal:
        run(0.001)
    best = float(re.search(r"can promise ([\d.]+)%", str(refusal.value))[1]) / 100
    with pytest.raises(LongPartError):
        run(best)
    with pytest.raises(DataError, match="can promise"):
        run((0.9 if command == "export" else 0.65) * best)


@pytest.mark.parametrize(("share", "text"), [(0.01, "1%"), (0.04191, "4.2%"), (0.2, "20%")])
def test_a_rate_on_offer_is_rounded_up(share, text):
    assert percent_at_least(share) == text
