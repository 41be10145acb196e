"""Dataclass fields that carry their help text and valid range. The command line is generated from them."""

import math
from collections.abc import Collection
from dataclasses import field, fields
from typing import Any

from dop_rt.errors import UsageError

_TYPE_NAMES = {bool: "true or false", int: "an integer", float: "a finite number", str: "a string"}


def define_option(default: Any, help_text: str, **constraints: Any) -> Any:
    """Return a dataclass field.

    Args:
        default: The default, which also gives the type. None means a float that is resolved later.
        help_text: The text for `--help`.
        **constraints: `choices`, or `min` and `max`. `shown_default` replaces the default in `--help`.
    """
    value_type = float if default is None else type(default)
    return field(default=default, metadata={"help": help_text, "type": value_type, **constraints})


def pop_fields(group: type[Any], options: dict[str, Any]) -> dict[str, Any]:
    """Remove from `options`, and return, the entries that are fields of the dataclass `group`."""
    return {spec.name: options.pop(spec.name) for spec in fields(group) if spec.name in options}


def validate_fields(group: Any, skipped_names: Collection[str] = ()) -> None:
    """Check each field of the frozen dataclass `group`, except `skipped_names`, and convert integers to floats.

    Raises:
        UsageError: A value has the wrong type or violates its constraints.
    """
    for spec in fields(group):
        value: Any = getattr(group, spec.name)
        rules, value_type = spec.metadata, spec.metadata["type"]
        if value is spec.default or spec.name in skipped_names:
            continue
        if value_type is float and isinstance(value, int | float) and not isinstance(value, bool):
            value = float(value)
            object.__setattr__(group, spec.name, value)  # 1 and 1.0 must give the same cache key
        if type(value) is not value_type or (value_type is float and not math.isfinite(value)):
            expected = _TYPE_NAMES[value_type]
        elif "choices" in rules and value not in rules["choices"]:
            expected = "one of " + ", ".join(rules["choices"])
        elif "min" in rules and not rules["min"] <= value <= rules.get("max", math.inf):
            expected = f"at least {rules['min']}" + (f" and at most {rules['max']}" if "max" in rules else "")
        else:
            continue
        raise UsageError(f"{spec.name} must be {expected}, not {value!r}")
