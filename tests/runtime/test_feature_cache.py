import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import demur
from demur.datasets.example import Example
from demur.export.backbone.splitting import split_network
from demur.export.sources.opening import open_model
from demur.runtime.backbone import Backbone
from demur.runtime.devices import CPU
from tests import networks

SIDE = 72
COLOURS = {"blue": (40, 40, 200), "red": (200, 40, 40)}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DEMUR_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def images_run(monkeypatch):
    """The size of each batch that reaches a backbone."""
    sizes = []
    run = Backbone.run
    monkeypatch.setattr(Backbone, "run", lambda self, x: sizes.append(len(x)) or run(self, x))
    return sizes


def network(folder, seed=0):
    random = np.random.default_rng(seed)
    model = networks.graph(
        f"""(float[N, 3, {SIDE}, {SIDE}] x) => (float[N, 2] y) {{
            maps = Conv<strides = [8, 8]>(x, kernels)
            positive = Relu(maps)
            pooled = GlobalAveragePool(positive)
            flat = Flatten(pooled)
            hidden = MatMul(flat, inner)
            active = Tanh(hidden)
            y = MatMul(active, last)
        }}""",
        kernels=random.normal(0, 0.1, (8, 3, 8, 8)).astype(np.float32),
        inner=random.normal(0, 0.3, (8, 6)).astype(np.float32),
        last=random.normal(0, 1, (6, 2)).astype(np.float32),
    )
    onnx.save(model, folder / f"{seed}.onnx")
    return folder / f"{seed}.onnx"


def photos(folder, count):
    examples = []
    for number in range(count):
        label = list(COLOURS)[number % 2]
        levels = np.random.default_rng(number).normal(COLOURS[label], 50, (6, 6, 3))
        file = folder / f"{number}.png"
        Image.fromarray(levels.clip(0, 255).astype(np.uint8)).resize((90, 80)).save(file)
        examples.append(Example(file.name, file, label))
    return examples


def backbone(folder, examples, seed=0):
    return split_network(open_model(network(folder, seed)), examples, {}, layers=2).backbone


def tensors(features):
    (inner,) = features.output.inner
    return [features.output.thumbnail, features.output.taps, inner.inputs, inner.slopes]


def test_known_images_come_back_the_same_among_new_and_broken_ones(tmp_path, images_run, caplog):
    examples = photos(tmp_path, 12)
    extractor = backbone(tmp_path, examples).extractor(CPU)
    first = extractor.extract(examples[::2], "")
    (tmp_path / "broken.png").write_bytes(b"broken")
    faulty = [Example(name, tmp_path / name) for name in ("broken.png", "missing.png")]

    second = extractor.extract(faulty + examples, "")
    assert sum(images_run) == 12
    assert second.examples == examples
    assert "Passed over 2 of 14 images" in caplog.text
    again = second.select(first.examples)
    assert (again.digests == first.digests).all()
    assert all(map(torch.equal, tensors(again), tensors(first)))


def test_the_key_is_the_content_the_graph_and_the_preprocessing(tmp_path, images_run):
    first, second = photos(tmp_path, 2)
    graph = backbone(tmp_path, [first])

    def is_run(graph, example):
        images_run.clear()
        graph.extractor(CPU).extract([example], "")
        return bool(images_run)

    assert is_run(graph, first)
    assert not is_run(graph, Example("a copy", shutil.copy(first.source, tmp_path / "copy.png")))
    assert is_run(backbone(tmp_path, [first], seed=1), first)
    assert is_run(replace(graph, preprocessing=replace(graph.preprocessing, fit="pad")), first)
    shutil.copy2(second.source, first.source)
    assert is_run(graph, first)


def test_a_second_export_runs_only_the_new_images(tmp_path, images_run, monkeypatch):
    examples = photos(tmp_path, 43)

    def export(images, **options):
        images_run.clear()
        out = tmp_path / "bundle"
        return demur.export_bundle(network(tmp_path), images, out, new_head=True, **options)

    first = export(examples[:40])
    assert sum(images_run) > 400
    assert export(examples[:40]).manifest.version == first.manifest.version
    export(examples[:40], false_alarm_rate=0.1)
    assert not images_run
    export(examples)
    assert sum(images_run) == 6  # Each new image, and its altered copy.


def test_a_set_may_list_one_image_twice(tmp_path):
    examples = photos(tmp_path, 2) * 2
    extractor = backbone(tmp_path, examples).extractor(CPU)
    assert extractor.extract(examples, "").examples == examples
