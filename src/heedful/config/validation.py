"""Checks one section of settings against its schema, and says what is wrong in the user's terms."""

import copy
import dataclasses
import inspect
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from typing import Any, Optional, get_type_hints

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from heedful.config.literals import NULLS, Null, is_literal, same
from heedful.config.registry import Factory
from heedful.limits import UsageError, unknown

LENIENT = ConfigDict(allow_inf_nan=False, protected_namespaces=())
#: In a schema, in place of a default that is no literal. Pydantic would copy or interpret that.
UNSTORED = object()


def schema_of(factory: Factory) -> type[BaseModel]:
    """Make the schema of a factory's settings from its signature.

    Its keyword arguments are the settings, and their annotations are the limits.
    """
    try:
        signature = inspect.signature(factory)
    except ValueError:  # written in C, or a partial whose arguments do not fit
        return create_model("Arguments", __config__=LENIENT | {"extra": "allow"})
    return _schema(_FactoryKey(factory, signature))


def validated(section: str, schema: type[BaseModel], given: dict[str, Any]) -> dict[str, Any]:
    """Check the settings that were given for a section, and fill in the defaults.

    Args:
        section: Its name, such as "world", for messages.
        schema: What settings it has.
        given: Values by name, without the section.

    Returns:
        Every setting, as a literal that a run can store. A default that is no literal is left out.

    Raises:
        UsageError: If a setting is unknown, missing or out of bounds, or cannot be stored.
    """
    given = {
        name: _interpreted(value, schema.model_fields.get(name)) for name, value in given.items()
    }
    values = _parsed(section, schema, given)
    stored = {name: value for name, value in values.items() if is_literal(value)}
    for name in given.keys() - stored.keys():
        # An annotation such as Path or an enum makes the value again from its plain form.
        if is_literal(given[name]):
            stored[name] = given[name]
            continue
        with suppress(ValueError, TypeError):
            plain = to_jsonable_python(values[name], serialize_unknown=True)
            again = _parsed(section, schema, given | {name: plain})[name]
            if is_literal(plain) and same(again, values[name]):
                stored[name] = plain
                continue
        raise UsageError(
            f"{section}.{name} cannot be {_shown(given[name])}: a run could not store it as it is."
            " Bind it into the factory, with functools.partial."
        )
    return stored


def arguments(
    section: str, schema: type[BaseModel], stored: dict[str, Any], given: Collection[str]
) -> dict[str, Any]:
    """Turn a section's stored settings into the keyword arguments of its factory.

    A setting is passed only if the user gave it or it differs from the factory's default.

    Args:
        section: Its name, such as "world".
        schema: What settings it has.
        stored: What `validated` returned.
        given: The full keys that the user set, such as "world.size".
    """
    passed = {
        name: copy.deepcopy(value)  # which the factory may change
        for name, value in stored.items()
        if f"{section}.{name}" in given or not _is_default(schema, name, value)
    }
    values = _parsed(section, schema, passed)
    return {name: values[name] for name in passed}


def _is_default(schema: type[BaseModel], name: str, value: Any) -> bool:
    return name in schema.model_fields and same(value, schema.model_fields[name].default)


def _parsed(section: str, schema: type[BaseModel], given: dict[str, Any]) -> dict[str, Any]:
    # A default is neither checked nor converted, since many do not fit their own annotations.
    chosen = {name: value for name, value in given.items() if not _is_default(schema, name, value)}
    try:
        model = schema.model_validate(chosen)
    except ValidationError as failure:
        raise _mistake(section, schema, given, failure.errors()) from None
    # Pydantic turns an Iterable into an iterator, which would be empty on its second use.
    return {name: given[name] if isinstance(value, Iterator) else value for name, value in model}


def _mistake(
    section: str, schema: type[BaseModel], given: dict[str, Any], errors: list[Any]
) -> UsageError:
    error = next((e for e in errors if e["type"] == "extra_forbidden"), errors[0])
    name = str(error["loc"][0])
    key = f"{section}.{name}"
    if error["type"] == "extra_forbidden":
        return unknown("setting", key, (f"{section}.{n}" for n in schema.model_fields))
    if name not in given:
        return UsageError(f"{key} has no default: set it.")
    reason = error["msg"].replace("Input", "it", 1)
    hint = " Put quotes around text." if error["type"] == "string_type" else ""
    return UsageError(f"{key} cannot be {_shown(given[name])}: {reason}.{hint}")


def _shown(value: Any) -> str:
    return repr(value) if is_literal(value) else " ".join(repr(value).split())


def _without_numpy(value: Any) -> Any:
    """Put Python's numbers in place of NumPy's."""
    if type(value) in (list, tuple, set):
        return type(value)(map(_without_numpy, value))
    if type(value) is dict:
        return dict(map(_without_numpy, value.items()))
    return value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value


def _interpreted(value: Any, field: FieldInfo | None) -> Any:
    """Take the word `none` as None, unless the setting wants text."""
    if type(value) not in (str, Null) or value.lower() not in NULLS:
        return _without_numpy(value)
    word = str(value)
    if field is None or field.annotation is Any:
        wants_text = field is not None and isinstance(field.default, str)
        return word if wants_text or not isinstance(value, Null) else None
    if not _fits(word, field):
        return None
    is_listed = not _fits("any other word", field)
    return word if is_listed or not isinstance(value, Null) or not _fits(None, field) else None


def _fits(value: Any, field: FieldInfo) -> bool:
    try:
        TypeAdapter(tuple[field.annotation], config=LENIENT).validate_python([value])  # type: ignore[name-defined]
    except ValidationError:
        return False
    return True


@dataclasses.dataclass(frozen=True, eq=False)
class _FactoryKey:
    """A factory as the key of a cache, whether or not it can be hashed."""

    factory: Factory
    signature: inspect.Signature

    def __hash__(self) -> int:
        return id(self.factory)

    def __eq__(self, other: Any) -> bool:
        return self.factory is other.factory


@lru_cache(maxsize=64)
def _schema(key: _FactoryKey) -> type[BaseModel]:
    parameters, hints = key.signature.parameters.values(), _hints(key.factory)
    fields: dict[str, Any] = {
        p.name: (_checkable(hints.get(p.name, p.annotation), p.default), _default_of(p))
        for p in parameters
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and not p.name.startswith("_")
    }
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    config: Any = LENIENT | {"extra": "allow" if takes_any else "forbid"}
    with warnings.catch_warnings(action="ignore"):  # that a name such as `copy` is pydantic's too
        return create_model("Arguments", __config__=config, **fields)


def _default_of(parameter: inspect.Parameter) -> Any:
    if parameter.default is parameter.empty:
        return ...
    return copy.deepcopy(parameter.default) if is_literal(parameter.default) else UNSTORED


def _hints(factory: Any) -> dict[str, Any]:
    while isinstance(factory, partial):
        factory = factory.func
    if isinstance(factory, type) and not dataclasses.is_dataclass(factory):
        factory = factory.__init__  # type: ignore[misc]
    try:
        return get_type_hints(factory, include_extras=True)
    except NameError, TypeError, AttributeError:  # names imported only for a type checker
        return {}


def _checkable(hint: Any, default: Any) -> Any:
    """Give an annotation that pydantic can check, or Any if it cannot, as with an array's.

    It is widened to take a default of None.
    """
    if hint is inspect.Parameter.empty or hint is Any or isinstance(hint, str):
        return type(default) if isinstance(default, Enum) else Any
    try:
        adapter = TypeAdapter(tuple[hint], config=LENIENT)
        with suppress(ValidationError):
            adapter.validate_python([None])  # which fails otherwise if a name in it is undefined
    except Exception:
        return Any
    return Optional[hint] if default is None else hint  # noqa: UP045
