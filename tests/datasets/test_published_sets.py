"""Small look-alikes of public sets, each given as a folder and as a zip of it."""

import pytest

from demur.datasets.sets import open_set
from demur.export.fitting.sets import open_sets
from tests.datasets.small_sets import named, write, zipped

PETS = [("1.png", "cat"), ("2.png", "dog")]
HELD_OUT = [("3.png", "cat"), ("4.png", "dog")]
LABEL_STUDIO = (
    '"annotation_id","annotator","{heading}","created_at","id","image","lead_time","updated_at"\n'
    '1,"1","cat","2024-05-01T10:00:00Z",1,"{}",2.5,"2024-05-01T10:00:00Z"\n'
    '2,"1","dog","2024-05-01T10:00:09Z",2,"{}",1.5,"2024-05-01T10:00:09Z"\n'
)


def images(*patterns, numbers=(1, 2)):
    pairs = list(zip(("cat", "dog"), numbers, strict=True))
    return {pattern.format(label=label, n=n): None for pattern in patterns for label, n in pairs}


def held_out(*patterns):
    return images(*patterns, numbers=(3, 4))


WITHOUT_VALIDATION = {
    "class folders": images("{label}/{n}.png"),
    "wrapped twice": images("archive/PetImages/{label}/{n}.png"),
    "from macOS": images("pets/{label}/{n}.png", "__MACOSX/pets/{label}/._{n}.png"),
    "a banner": images("{label}/{n}.png") | {"banner.png": None},
    "a README's folder": images("data/{label}/{n}.png")
    | {"README.md": "![](assets/a%20b.png) ![](data/cat/1.png)", "assets/a b.png": None},
    "train and test": images("Train/{label}/{n}.png") | held_out("TEST/{label}/{n}.png"),
    "numbered splits": images("1_train/{label}/{n}.png") | held_out("2_test/{label}/{n}.png"),
    "a README's spare pictures": images("{label}/{n}.png")
    | {"README.md": "![](assets/a.png)", "assets/a.png": None, "assets/old.png": None},
    "train and predict": images("train/{label}/{n}.png") | held_out("Predict/{n}.png"),
    "splits in each class": images("{label}/train/{n}.png") | held_out("{label}/test/{n}.png"),
    "lists in a folder": images("images/{label}/{n}.png")
    | held_out("images/{label}/{n}.png")
    | {"meta/train.txt": "cat/1\ndog/2", "meta/test.txt": "cat/3\ndog/4"},
    "a list for each class": images("{n}.png")
    | {"labels.json": '{"cat": ["1.png"], "dog": ["2.png"]}'},
    "classes by id": images("{n}.png")
    | {"labels.csv": "Width,ClassId,Path\n9,cat,1.png\n8,dog,2.png"},
    "only train": images("data/train/{label}/{n}.png"),
    "doubled splits": images("seg_train/seg_train/{label}/{n}.png")
    | held_out("seg_test/seg_test/{label}/{n}.png", "seg_pred/seg_pred/{n}.png"),
    "a competition": images("train_images/{n}.png", "test_images/{n}.png")
    | {
        "train.csv": "id_code,diagnosis,age\n1,cat,3\n2,dog,5",
        "test.csv": "id_code\n1\n2",
        "sample_submission.csv": "id_code,diagnosis\n1,cat\n2,cat",
    },
    "one table for train": images("train/{n}.png")
    | held_out("test/{n}.png")
    | {"labels.csv": "id,breed\n1,cat\n2,dog"},
    "a table and its folder": images("jpg/{n}.png") | {"labels.txt": "1 cat\n2 dog"},
    "lists without labels": images("{label}/{n}.png")
    | held_out("{label}/{n}.png")
    | {"train.txt": "cat/1\ndog/2", "test.txt": "cat/3\ndog/4"},
    "a map in JSON": images("{n}.png") | {"labels.json": '{"1.png": "cat", "2.png": "dog"}'},
    "Label Studio's uploads": images("photos/{n}.png")
    | {
        "project-1.csv": LABEL_STUDIO.format(
            "/data/upload/1/0a1b2c3d-1.png", "/data/upload/1/4e5f6a7b-2.png", heading="choice"
        )
    },
    "Label Studio's local files": images("my pets/{n}.png")
    | {
        "project-1.csv": LABEL_STUDIO.format(
            "/data/local-files/?d=home/my%20pets/1.png",
            "s3://bucket/2.png?signature=ab.cd",
            heading="animal",
        )
    },
}
WITH_VALIDATION = {
    "splits in a wrapper": images("pets/TRAIN/{label}/{n}.png", "pets/test/{n}.png")
    | held_out("pets/Val/{label}/{n}.png"),
    "a calibration folder": images("train/{label}/{n}.png")
    | held_out("calibration/{label}/{n}.png"),
    "splits in images": images("images/train/{label}/{n}.png")
    | held_out("images/val/{label}/{n}.png")
    | {"annotations/train/notes.txt": "None"},
    "fastai": images("{n}.png")
    | held_out("{n}.png")
    | {
        "labels.csv": "name,label,is_valid\n1.png,cat,False\n2.png,dog,False\n"
        "3.png,cat,True\n4.png,dog,True"
    },
    "a repository": images("data/train/{label}/{n}.png", "figures/{n}.png")
    | held_out("data/dev/{label}/{n}.png"),
    "Hugging Face": images("data/train/{n}.png")
    | held_out("data/validation/{n}.png")
    | {
        "data/train/metadata.jsonl": '{"file_name": "1.png", "label": "cat"}\n\n'
        '{"label": ["dog"], "file_name": "2.png"}\n',
        "data/validation/metadata.csv": "file_name,label\n3.png,cat\n4.png,dog",
    },
    "one metadata file": images("train/{n}.png")
    | held_out("val/{n}.png")
    | {
        "metadata.csv": "file_name,label\ntrain/1.png,cat\ntrain/2.png,dog\n"
        "val/3.png,cat\nval/4.png,dog"
    },
    "Roboflow": images("train/{n}.png")
    | held_out("valid/{n}.png")
    | {
        "README.roboflow.txt": "Pets",
        "train/_classes.csv": "filename, cat, dog\n1.png, 1, 0\n2.png, 0, 1",
        "valid/_classes.csv": "filename, Unlabeled, cat, dog\n3.png, 0, 1, 0\n4.png, 0, 0, 1",
    },
    "a table for each split": images("images/{n}.png")
    | held_out("images/{n}.png")
    | {"train.txt": "1.png cat\n2.png dog", "val.txt": "3.png cat\n4.png dog"},
    "Tiny ImageNet": images("train/{label}/images/{n}.png")
    | held_out("val/images/{n}.png")
    | {"val/val_annotations.txt": "3.png\tcat\t0\t3\t44\t62\n4.png\tdog\t5\t0\t57\t59"},
}


@pytest.fixture(params=["folder", "zip"])
def publish(request, tmp_path):
    def publish(files):
        if request.param == "zip":
            return zipped(tmp_path / "set.zip", files)
        write(tmp_path / "set", files)
        return tmp_path / "set"

    return publish


@pytest.mark.parametrize("kind", WITHOUT_VALIDATION)
def test_a_set_without_a_validation_split_goes_in_as_it_is(publish, kind):
    sets = open_sets(publish(WITHOUT_VALIDATION[kind]), None, True, open_set)
    assert named(sets.data) == PETS
    assert all(example.source.exists() for example in sets.data)
    assert not any("test" in example.source.parent.name for example in sets.data)
    assert sets.calibration is None


@pytest.mark.parametrize("kind", WITH_VALIDATION)
def test_a_validation_split_calibrates(publish, kind):
    sets = open_sets(publish(WITH_VALIDATION[kind]), None, False, open_set)
    assert named(sets.data) == PETS
    assert named(sets.calibration) == HELD_OUT


def test_a_new_head_does_without_a_validation_split_that_differs(publish, caplog):
    data = publish(images("train/{label}/{n}.png") | held_out("val/{n}.png"))
    assert open_sets(data, None, True, open_set).calibration is None
    assert f"{data / 'val'} is laid out differently" in caplog.text
