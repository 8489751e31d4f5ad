import gc
import os
from itertools import islice
from pathlib import Path

import onnx
import pytest
from hypothesis import settings

import demur
from demur.bundle.store import write_bundle
from demur.datasets.sets import open_set
from demur.export.fitting import familiarity
from demur.images.stand_ins import stand_ins
from tests import networks, reuse
from tests.flags import with_light_flag
from tests.serving import Server

DATA = Path(__file__).parent / "data"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """The tests neither read nor fill the cache of whoever runs them."""
    os.environ["DEMUR_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


def pytest_collection_finish():
    # Otherwise every full collection walks all that torch and the tests have imported.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def reused_steps():
    with pytest.MonkeyPatch.context() as monkeypatch:
        reuse.install(monkeypatch)
        yield


@pytest.fixture
def few_stand_ins(monkeypatch):
    """Halves an export's time and weakens its flag, so it is for tests that never look at that."""

    def first_few(familiar, tiny):
        return islice(stand_ins(familiar, tiny), 28)

    monkeypatch.setattr(familiarity, "stand_ins", first_few)


def pytest_itemcollected(item):
    if "large_data" in item.fixturenames:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def large_data():
    if "DEMUR_DATA" not in os.environ:
        pytest.skip("set DEMUR_DATA to run the tests on large data")
    return Path(os.environ["DEMUR_DATA"])


@pytest.fixture(scope="session")
def mnist():
    return open_set(DATA / "mnist.npz")


@pytest.fixture(scope="session")
def fashion():
    return open_set(DATA / "fashion.npz")


@pytest.fixture(scope="session")
def digits():
    return demur.load()


@pytest.fixture(scope="session")
def mlp(mnist):
    """Trained on the first thousand images of `mnist`."""
    return networks.trained_mlp(mnist[:1000])


@pytest.fixture(scope="session")
def mlp_onnx(mlp, tmp_path_factory):
    path = tmp_path_factory.mktemp("network") / "mlp.onnx"
    onnx.save(networks.mlp_graph(mlp), path)
    return path


@pytest.fixture(scope="session")
def mlp_bundle(mlp_onnx, mnist, tmp_path_factory):
    """Calibrated on the second thousand images of `mnist`."""
    path = tmp_path_factory.mktemp("bundles") / "mlp"
    demur.export_bundle(mlp_onnx, mnist[:1000], path, calibration=mnist[1000:2000])
    return path


@pytest.fixture(scope="session")
def light_bundle(mlp_bundle, tmp_path_factory):
    """`mlp_bundle` with a flag that stores few vectors, for tests that write it again and again."""
    bundle = demur.read_bundle(mlp_bundle)
    path = tmp_path_factory.mktemp("bundles") / "light"
    write_bundle(path, with_light_flag(bundle), lambda _: "")
    return path


@pytest.fixture(scope="session")
def cross_fitted_bundle(mlp_onnx, mnist, tmp_path_factory):
    """With a new head, of the first 400 images that `mlp` never saw."""
    path = tmp_path_factory.mktemp("bundles") / "cross-fitted"
    demur.export_bundle(mlp_onnx, mnist[1000:1400], path, new_head=True)
    return path


@pytest.fixture(scope="session")
def server():
    with Server() as running:
        yield running
