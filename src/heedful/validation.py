"""Checks one section of settings against its schema, and says what is wrong in the user's terms."""

import inspect
import json
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from heedful.limits import UsageError, unknown
from heedful.registry import Factory


def schema_of(factory: Factory) -> type[BaseModel]:
    """A factory's keyword arguments are its settings, and their annotations are the limits."""
    parameters = inspect.signature(factory).parameters.values()
    try:
        hints = get_type_hints(factory, include_extras=True)
    except (NameError, TypeError):  # a partial, or names imported only for a type checker
        hints = {}
    fields: dict[str, Any] = {
        p.name: (hints.get(p.name, Any), ... if p.default is p.empty else p.default)
        for p in parameters
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and not p.name.startswith("_")
    }
    config = ConfigDict(
        extra="allow" if any(p.kind is p.VAR_KEYWORD for p in parameters) else "forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        protected_namespaces=(),
    )
    return create_model("Arguments", __config__=config, **fields)


def validated(section: str, schema: type[BaseModel], given: dict[str, Any]) -> dict[str, Any]:
    """Every setting of a section, as JSON values. A default that JSON cannot hold is left out."""
    try:
        values = dict(schema.model_validate(given))
    except ValidationError as failure:
        error = failure.errors()[0]
        key = f"{section}.{error['loc'][0]}"
        if error["type"] == "extra_forbidden":
            raise unknown("setting", key, (f"{section}.{n}" for n in schema.model_fields)) from None
        if error["type"] == "missing":
            raise UsageError(f"{key} has no default: set it.") from None
        reason = error["msg"].replace("Input", "it", 1)
        raise UsageError(f"{key} cannot be {error['input']!r}: {reason}.") from None
    plain = {}
    for name, value in values.items():
        try:
            plain[name] = json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError):
            if name in given:
                raise UsageError(
                    f"{section}.{name} cannot be {value!r}: a run stores its settings as JSON."
                    " Bind other values into the factory."
                ) from None
    return plain
