"""Users' files: read within limits, with errors that name the file, and written whole."""

import json
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import yaml

from .limits import MAX_JSON_BYTES, MAX_YAML_BYTES, MAX_YAML_DEPTH, MAX_YAML_VALUES

FilePath = str | PathLike[str]
_Schema = TypeVar("_Schema")


class _UniqueKeyLoader(yaml.CSafeLoader):
    """PyYAML would keep the last of two equal keys and say nothing."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise ValueError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}")
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: FilePath) -> Any:
    data = _read_bytes(path, MAX_YAML_BYTES)
    try:
        _check_yaml_extent(data)
        return yaml.load(data, _UniqueKeyLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"{path} is not usable YAML: {error}") from None


def read_json(path: FilePath) -> Any:
    data = _read_bytes(path, MAX_JSON_BYTES)
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not usable JSON: {error}") from None


def write_whole(path: Path, content: bytes) -> None:
    """An interruption leaves the old file, never half of the new one."""
    draft = path.with_name(f".{path.name}.part")
    draft.write_bytes(content)
    draft.replace(path)


def validate(schema: type[_Schema], data: object, source: FilePath) -> _Schema:
    """`data` as a pydantic model or a dataclass, or one ValueError that lists what is wrong."""
    import pydantic

    try:
        return pydantic.TypeAdapter(schema).validate_python(data)
    except pydantic.ValidationError as error:
        faults = [
            f"{'.'.join(map(str, e['loc'])) or 'top level'}: {e['msg']}" for e in error.errors()
        ]
        raise ValueError(f"{source}: {'; '.join(faults[:5])}") from None


def _read_bytes(path: FilePath, limit: int) -> bytes:
    with open(path, "rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"{path} is over the limit of {limit >> 20} MiB")
    return data


def _check_yaml_extent(data: bytes) -> None:
    """Walks the events, so that neither deep nesting nor an alias bomb is ever built."""
    values = 0
    open_collections: list[tuple[str | None, int]] = []
    size_of_anchor: dict[str | None, int] = {}
    for event in yaml.parse(data, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before = open_collections.pop()
            size_of_anchor[anchor] = values - values_before
        values += size_of_anchor.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_YAML_DEPTH:
            raise ValueError(f"it nests deeper than the limit of {MAX_YAML_DEPTH}")
        if values > MAX_YAML_VALUES:
            raise ValueError(f"it holds more than the limit of {MAX_YAML_VALUES} values")
