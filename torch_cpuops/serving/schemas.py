"""Limits for a request's schemas, within which llguidance is quick and its recursion fits."""

import json
from typing import Any

MOST_BYTES = 256 << 10
MOST_VALUES = 10_000
MOST_KEYS = 1000  # of one object. Optional properties take quadratic time.
MOST_CHARACTERS = 8192  # of one string. The rest of a constant is tokenized in each step.
MOST_EXACT = 1 << 53  # It holds numbers as doubles.
# It recurses along references, and an overflow would end the process.
STACK_BYTES = 128 << 20


def check_limits(schemas: list[Any], field: str) -> None:
    def refuse(limit: str) -> ValueError:
        return ValueError(f"the schema of {field} is past the limit of {limit}")

    if len(json.dumps(schemas)) > MOST_BYTES:
        raise refuse(f"{MOST_BYTES >> 10} KiB")
    values = list(schemas)
    for value in values:
        if isinstance(value, str) and len(value) > MOST_CHARACTERS:
            raise refuse(f"{MOST_CHARACTERS:,} characters in a string")
        if type(value) is int and abs(value) > MOST_EXACT:
            raise refuse("2^53 for an integer")
        if isinstance(value, dict):
            _narrow_bounds(value)
            required = value.get("required")
            if max(len(value), len(required) if isinstance(required, list) else 0) > MOST_KEYS:
                raise refuse(f"{MOST_KEYS:,} keys in an object")
            values += [x for key, x in value.items() if key != "description" or type(x) is not str]
            values += [key for key in value if len(key) > MOST_CHARACTERS]
        elif isinstance(value, list):
            values += value
    if len(values) > MOST_VALUES:
        raise refuse(f"{MOST_VALUES:,} values")


def _narrow_bounds(schema: dict[str, Any]) -> None:
    """Generators write those of an int64, and a narrower range still satisfies them."""
    for keys, sign in ((("maximum", "exclusiveMaximum"), 1), (("minimum", "exclusiveMinimum"), -1)):
        for key in keys:
            if type(schema.get(key)) is int and sign * schema[key] > MOST_EXACT:
                schema[key] = sign * MOST_EXACT
