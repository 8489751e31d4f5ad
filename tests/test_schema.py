from typing import get_type_hints

from demur.schema import OptionKeywords, Options


def test_the_typed_keywords_are_exactly_the_options():
    options = {name: field.annotation for name, field in Options.model_fields.items()}
    assert get_type_hints(OptionKeywords) == options
    assert not OptionKeywords.__required_keys__
