from demur.server.metrics import Metrics


def test_observing_many_at_once_equals_observing_each():
    amounts, texts = [0, 1e-4, 1.1e-4, 0.5, 0.5, 10, 11], []
    for together in (True, False):
        metrics = Metrics()
        histogram = metrics.stages.labels("model", "stage")
        if together:
            histogram.observe_all(amounts)
        else:
            for amount in amounts:
                histogram.observe(amount)
        texts.append(
            [line for line in metrics.exposition().splitlines() if b"_created" not in line]
        )
    assert texts[0] == texts[1]
