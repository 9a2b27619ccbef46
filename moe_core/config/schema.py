"""Holding a file's content to a schema, with faults in the file's own terms."""

import difflib
from collections.abc import Iterable
from typing import Any, TypeVar

_Schema = TypeVar("_Schema")
_MOST_FAULTS = 5


def validate(schema: type[_Schema], data: object, source: object) -> _Schema:
    """`data` as a pydantic model or a dataclass, or one ValueError that lists what is wrong."""
    import pydantic

    adapter = pydantic.TypeAdapter(schema)
    try:
        return adapter.validate_python(data)
    except pydantic.ValidationError as error:
        faults = [_describe(fault, adapter) for fault in error.errors()[:_MOST_FAULTS]]
        raise ValueError(f"{source}: {'; '.join(faults)}") from None


def unknown_key(path: str, known: Iterable[str]) -> str:
    """
    >>> unknown_key("moe_config.Bakend", ["backend", "tokens"])
    'unknown key moe_config.Bakend (did you mean backend?)'
    """
    key = path.rpartition(".")[2]
    close = difflib.get_close_matches(key.lower(), set(known) - {key}, n=1)
    return f"unknown key {path}" + (f" (did you mean {close[0]}?)" if close else "")


def _describe(fault: Any, adapter: Any) -> str:
    path = ".".join(map(str, fault["loc"]))
    match fault["type"]:
        case "extra_forbidden" | "unexpected_keyword_argument":
            whole = adapter.json_schema()
            sections = [whole, *whole.get("$defs", {}).values()]
            return unknown_key(path, (key for s in sections for key in s.get("properties", ())))
        case "missing":
            return f"{path} is missing"
        case "model_type" | "dataclass_type" | "dict_type":
            return f"{path or 'it'} must hold `key: value` lines, got {fault['input']!r:.60}"
        case "value_error":
            return ": ".join(filter(None, (path, str(fault["ctx"]["error"]))))
    given = "nothing" if fault["input"] is None else f"{fault['input']!r:.60}"
    return f"{path}: {fault['msg'].partition(', unable')[0].removeprefix('Input ')}, got {given}"
