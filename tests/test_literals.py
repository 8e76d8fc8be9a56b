"""Any value that a setting can hold survives being typed, varied and stored."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from heedful import UsageError
from heedful.config import parsing
from heedful.config.literals import as_text, from_json, parse_value, to_json

QUICK = settings(max_examples=150, derandomize=True, database=None, deadline=None)
#: Pieces of text that mean something to the parser.
PIECES = [*"[](){},'\"\\#=:-. \n1ae", "none", "None", "true", "inf", "nan", "set()", "python"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join) | st.text(max_size=4)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS
KEYS = SCALARS | st.tuples(SCALARS, SCALARS)
VALUES = st.recursive(
    SCALARS | st.sets(KEYS, max_size=2),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(KEYS, inner, max_size=2)
    ),
    max_leaves=5,
)


def typed(value):
    """A form in which 1, 1.0 and True differ, and so do a list and a tuple."""
    if isinstance(value, dict):
        return dict, [typed(item) for item in value.items()]
    if isinstance(value, set):
        return set, sorted(repr(typed(item)) for item in value)
    if isinstance(value, (list, tuple)):
        return type(value), [typed(item) for item in value]
    return type(value), repr(value)


@QUICK
@given(VALUES)
@example("none")
@example("a # b")
def test_a_value_comes_back_from_a_command(value):
    given = parsing.from_assignments([f"world.x={as_text(value)}"])
    assert typed(given["world.x"]) == typed(value)


@QUICK
@given(st.lists(VALUES, min_size=1, max_size=3))
@example(["it's", "a,b", ["]"], "", "\\", "'\",", 1])
def test_values_come_back_from_a_list_to_vary(values):
    varied = parsing.from_variations([f"world.x={','.join(map(as_text, values))}"])
    assert typed(varied["world.x"]) == typed(values)


@QUICK
@given(VALUES)
@example({"python": "1"})
@example([float("inf"), {0: (1,)}])
def test_a_value_comes_back_from_strict_json(value):
    stored = json.dumps(to_json(value), allow_nan=False)
    assert typed(from_json(json.loads(stored))) == typed(value)


@QUICK
@given(TEXTS)
@example("[\n[")
def test_any_text_is_read_or_refused_in_one_line(text):
    try:
        value = parse_value(text)
    except UsageError as error:
        assert text.strip()[0] in "[({" and "\n" not in str(error)
    else:
        assert not isinstance(value, str) or value == text.strip() or set("'\"([") & set(text)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[true,false,none]", [True, False, None]),
        ("[red, blue]", ["red", "blue"]),
        ("1,2", (1, 2)),
        ("{speed: 2, 0: -inf}", {"speed": 2, 0: -float("inf")}),
        ("'3'", "3"),
        ("3m", "3m"),
        ("007", "007"),
        ("2024-10-11", "2024-10-11"),
        ("red,blue", "red,blue"),
        ("5#6", "5#6"),
        ("[ab]_*", "[ab]_*"),
    ],
)
def test_values_are_read_as_people_type_them(text, value):
    assert typed(parse_value(text)) == typed(value)


@pytest.mark.parametrize("text", ["[1,2", "[a/b]", "[[1],[2]"])
def test_a_broken_list_does_not_pass_for_text(text):
    with pytest.raises(UsageError, match="Check its brackets"):
        parse_value(text)


def test_a_key_that_is_varied_twice_has_all_its_values():
    varied = parsing.from_variations(["world.x=[1,2],it's", "world.x=3"])
    assert varied == {"world.x": [[1, 2], "it's", 3]}
