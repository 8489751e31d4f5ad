import ast
import weakref
from pathlib import Path

import pytest

from demur import errors
from demur.errors import DemurError, ModelError, OverloadedError, TooLargeError, error_for
from demur.schema import failure


def errors_in_the_source():
    """Yield an error for each place where the package builds a subclass with a literal code."""
    for file in Path(errors.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case ast.Call(ast.Name(name), [_, ast.Constant(str(code))]):
                    is_subclass = name.endswith("Error") and name != "DemurError"
                    # Only the client itself says "unreachable".
                    if is_subclass and hasattr(errors, name) and code != "unreachable":
                        yield getattr(errors, name)("What went wrong.", code)


@pytest.mark.parametrize("in_batch", [False, True])
def test_every_error_of_the_server_is_rebuilt_from_its_reply(in_batch):
    raised = [*errors_in_the_source(), OverloadedError(), DemurError("Empty.", "empty_image")]
    assert len({error.code for error in raised}) > 20
    for error in raised:
        reply = failure(error)
        rebuilt = error_for(None if in_batch else error.status, reply["code"], reply["error"])
        assert type(rebuilt) is type(error), error.code
        assert failure(rebuilt) == reply
        assert rebuilt.status == error.status


@pytest.mark.parametrize(
    ("status", "code", "expected"),
    [
        (413, "from_a_newer_server", TooLargeError),
        (500, "invalid", ModelError),
        (500, "internal", DemurError),
        (405, "method_not_allowed", DemurError),
    ],
)
def test_the_status_is_kept_and_decides_where_the_code_does_not(status, code, expected):
    error = error_for(status, code, "What went wrong.")
    assert type(error) is expected
    assert (error.status, error.code) == (status, code)


def test_a_detached_error_lets_go_of_what_its_cause_held():
    class Picture:
        pass

    def decode(picture):
        try:
            raise OSError("cut off")
        except OSError as error:
            raise DemurError("Damaged.") from error

    picture = Picture()
    reference = weakref.ref(picture)
    try:
        decode(picture)
    except DemurError as error:
        kept = error
    del picture
    assert reference() is not None
    assert kept.detached() is kept
    assert reference() is None
