import pytest

from demur.system.hardware import usable_cores, usable_memory


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000\n", "memory.max": "1000\n"},
        {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}
        | {"memory/memory.limit_in_bytes": "1000\n"},
    ],
    ids=["v2", "v1"],
)
def test_a_container_gets_what_its_limits_allow(tmp_path, files):
    unlimited = usable_cores(tmp_path), usable_memory(tmp_path)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == (1, 1000)
    for name, text in files.items():
        none = "max" if name.endswith(".max") else "-1"
        (tmp_path / name).write_text(text.replace("50000", none).replace("1000\n", "max\n"))
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == unlimited
