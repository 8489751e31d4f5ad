from fractions import Fraction

from demur.system.spelling import command_line_spelling, options


def test_several_options_can_be_pasted_into_a_call_or_a_command():
    values = {"scale": Fraction(1, 255), "fit": "crop", "mean": (0.5, 0.25), "new_head": True}
    assert options(**values) == "scale=1/255, fit='crop', mean=(0.5, 0.25), new_head=True"
    with command_line_spelling():
        assert options(**values) == "--scale 1/255 --fit crop --mean 0.5 0.25 --new-head"
