import demur
from tests.files import write_folder


def test_each_command_takes_its_own_rows_of_a_table(mlp_onnx, mnist, tmp_path):
    examples = mnist[1000:1120]
    splits = ["train"] * 50 + ["val"] * 40 + ["test"] * 30
    files = write_folder(tmp_path, examples)
    rows = zip(files, examples, splits, strict=True)
    table = tmp_path / "set.csv"
    table.write_text("\n".join(f"{file},{example.label},{split}" for file, example, split in rows))

    bundle = tmp_path / "bundle"
    demur.export_bundle(mlp_onnx, table, bundle)
    calibrating = demur.load(bundle).manifest.calibration.images
    assert 20 <= calibrating <= 40  # Some of the validation rows tune.
    demur.calibrate_bundle(bundle, table, bundle)
    assert demur.load(bundle).manifest.calibration.images == calibrating
    assert demur.evaluate_bundle(bundle, table).images == 30
