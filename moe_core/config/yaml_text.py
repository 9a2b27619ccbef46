"""YAML as people write it by hand."""

import re
import unicodedata
from typing import Any

import yaml

from .limits import MAX_YAML_DEPTH, MAX_YAML_VALUES

_IMPLIED_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
# Unicode spaces and colons come with pasted text, and YAML reads them as part of a word.
_LOOKALIKES = re.compile("[\u00a0\u3000\uff1a]")


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema, since YAML 1.1 reads 010 as 8, and `on` as true."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, form) for tag, form in resolvers if tag in _IMPLIED_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._depth = self._values = 0
        self._size_of: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Counts while it reads, so that neither deep nesting nor an alias bomb is ever built."""
        if self._depth > MAX_YAML_DEPTH:
            raise ValueError(f"it nests deeper than the limit of {MAX_YAML_DEPTH}")
        before = self._values
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        # An alias returns a node that was seen before, and counts as all of its values.
        self._values = before + self._size_of.setdefault(node, self._values - before + 1)
        if self._values > MAX_YAML_VALUES:
            raise ValueError(f"it holds more than the limit of {MAX_YAML_VALUES} values")
        return node

    def scan_to_next_token(self) -> None:
        """YAML allows a tab between tokens, though not as indentation. PyYAML refuses both."""
        super().scan_to_next_token()
        while self.peek() == "\t" and (self.flow_level or not self.allow_simple_key):
            self.forward()
            super().scan_to_next_token()

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()  # PyYAML would keep the last of two equal keys, and say nothing
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise ValueError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}")
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def parse_yaml(data: bytes) -> Any:
    """Dicts, lists, text and None, or a ValueError that says where the error is.

    >>> parse_yaml(b"a: [010, on, ~]")
    {'a': ['010', 'on', None]}
    """
    if not data.strip():
        raise ValueError("it is empty")
    try:
        return yaml.load(data, _TextLoader)
    except yaml.reader.ReaderError as error:
        raise ValueError(f"byte {error.position} is not UTF-8 text") from None
    except yaml.MarkedYAMLError as error:
        raise ValueError(_explain(error, data.decode("utf-8-sig", "replace"))) from None


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    number = error.problem_mark.line if error.problem_mark else 0
    # An error is often noticed one line late, so the line before is shown too.
    lines = list(enumerate(text.splitlines(), start=1))[max(number - 1, 0) : number + 1]
    message = f"line {number + 1}: {' '.join(filter(None, (error.context, error.problem)))}"
    for index, line in lines:
        if re.match(r" *\t", line):
            return f"line {index} is indented with a tab; use spaces"
        if found := _LOOKALIKES.search(line.partition("#")[0]):
            return f"line {index} has the character {unicodedata.name(found[0])}; type it again"
        message += f"\n{index:>5} | {line:.80}" if line.isprintable() else ""
    return message
