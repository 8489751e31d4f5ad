import pytest

from demur.system.text import printable


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("café \\ 'x'", "café \\ 'x'"),
        ("é\n\x1b[2J\\", "é\\n\\x1b[2J\\"),
        ("\u202e\udcff", "\\u202e\\udcff"),
    ],
)
def test_only_what_cannot_be_printed_is_escaped(line, expected):
    assert printable(line) == expected
