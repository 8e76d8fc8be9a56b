"""Settings' values as text and as JSON, written so that each comes back in its own type."""

import ast
import json
import math
import warnings
from typing import Any

from heedful.limits import UsageError

NULLS = ("none", "null")
WORDS = {"true": True, "false": False, "inf": math.inf} | dict.fromkeys(NULLS)
OPENING, CLOSING, QUOTES = ("[", "(", "{"), ("]", ")", "}"), ("'", '"')
TAG = "python"
UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


class Null(str):
    """The word `none` in a command or a file. The setting decides if it is None or text."""


def parse_value(text: str) -> Any:
    """Read a setting's value as it is typed: a number, a truth value, a list or the like.

    Anything else is taken as text.

    Raises:
        UsageError: If it starts with a bracket and seems meant as a literal, but is not one.
    """
    text = text.strip()
    if text.lower() in NULLS and text != "None":
        return Null(text)
    is_bracketed = text.startswith(OPENING)
    if "#" in text and not is_bracketed and not text.startswith(QUOTES):
        return text  # Python would read the rest as a comment
    try:
        return read_literal(parse_expression(text), bare_words=is_bracketed)
    except UNREADABLE:
        if is_bracketed and (text.endswith(CLOSING) or not set(CLOSING) & set(text)):
            shown = " ".join(text.split())
            raise UsageError(
                f"Cannot read the value {shown}. Check its brackets, and put quotes around text."
            ) from None
        return text


def parse_expression(text: str) -> ast.expr:
    """Parse text as one Python expression, without running it."""
    with warnings.catch_warnings(action="ignore"):  # about text that is nearly Python
        return ast.parse(text, mode="eval").body


def read_literal(expression: ast.expr, bare_words: bool = True) -> Any:
    """Evaluate an expression as `ast.literal_eval` does, but also accept the `WORDS`.

    Args:
        expression: From `parse_expression`.
        bare_words: Whether any other name is taken as text, so that `[a, b]` needs no quotes.

    Raises:
        ValueError: If it is no literal. Odd input may raise the others in `UNREADABLE`.
    """

    class Words(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            return node  # set()

        def visit_Name(self, node: ast.Name) -> ast.AST:
            if bare_words or node.id.lower() in WORDS:
                return ast.Constant(WORDS.get(node.id.lower(), node.id))
            return node

    value = ast.literal_eval(Words().visit(expression))
    if not is_literal(value):
        raise ValueError(value)
    return value


def is_literal(value: Any) -> bool:
    """Say whether a value is plain data, which `as_text` and `parse_value` give back as it is."""
    if type(value) in (list, tuple, set):
        return all(map(is_literal, value))
    if type(value) is dict:
        return is_literal([*value.items()])
    return type(value) in (type(None), bool, int, float, str) and value == value


def as_text(value: Any) -> str:
    """Write a literal as a user would type it, alone or in a list with commas between."""
    if type(value) is not str:
        return repr(value)
    is_plain = value.isprintable() and not {*OPENING, *CLOSING, *QUOTES, ","} & set(value)
    return value if value and is_plain and same(parse_value(value), value) else repr(value)


def same(first: Any, second: Any) -> bool:
    """Say whether two values are equal and of the same types throughout, so that 1 is not 1.0."""
    if type(first) is not type(second):
        return False
    if isinstance(first, (list, tuple)):
        return len(first) == len(second) and all(map(same, first, second, strict=True))
    if isinstance(first, dict):
        return same([*first.items()], [*second.items()])
    return bool(first == second)


def split_list(text: str) -> list[str]:
    """Split text at the commas that are outside all brackets and quotes, and drop blank items."""
    items, depth, quote, is_escaped = [""], 0, "", False
    for letter in text:
        if quote:
            quote = "" if letter == quote and not is_escaped else quote
            is_escaped = letter == "\\" and not is_escaped
        elif letter in QUOTES and (depth or not items[-1].strip()):  # else it is an apostrophe
            quote = letter
        elif letter == "," and not depth:
            items.append("")
            continue
        elif letter in OPENING:
            depth += 1
        elif letter in CLOSING:
            depth -= 1
        items[-1] += letter
    return [item.strip() for item in items if item.strip()]


def to_json(value: Any) -> Any:
    """Turn a literal into a value that JSON keeps as it is.

    One that JSON would change, such as a tuple, becomes `{"python": text}`.
    """
    try:
        if same(json.loads(json.dumps(value, allow_nan=False)), value) and not _is_tagged(value):
            return value
    except TypeError, ValueError:
        pass
    return {TAG: repr(value)}


def from_json(value: Any) -> Any:
    """Recover the literal that `to_json` was given."""
    return parse_value(str(value[TAG])) if _is_tagged(value) else value


def _is_tagged(value: Any) -> bool:
    return isinstance(value, dict) and [*value] == [TAG]
