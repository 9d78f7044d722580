"""Reads one Compose file, with the line of each value, and picks what its build needs."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from aenv.client.dockerfile.parser import decode
from aenv.errors import InvalidRequest

PROJECT_FOLDER = "/task/environment"
MAX_FILE_SIZE = 4 << 20

_BUILD_KEYS = {"image", "build", "platform", "pull_policy", "profiles", "extends"}
_VARIABLE = re.compile(r"(?<!\$)\$\{?([A-Za-z_]\w*)")


class Field(NamedTuple):
    """A value in a Compose file, and the keys that lead to it."""

    file: Path
    keys: tuple[str, ...]
    node: Node

    @property
    def text(self) -> str:
        """The value as it is written. That of a list or a mapping is empty."""
        return _text(self.node)

    @property
    def children(self) -> dict[str, "Field"]:
        pairs = _children(self.node).items()
        return {key: Field(self.file, (*self.keys, key), node) for key, node in pairs}

    def find(self, *patterns: str) -> Iterator["Field"]:
        """Yield what matches a pattern such as `build.args`. `*` is any key or item."""
        for pattern in patterns:
            found = [self]
            for part in pattern.split("."):
                found = [x for up in found for key, x in up.children.items() if part in ("*", key)]
            yield from found

    def error(self, problem: str) -> InvalidRequest:
        """Name the field, with `problem` straight after its name."""
        line, name = self.node.start_mark.line + 1, ".".join(self.keys)
        return InvalidRequest(f"{self.file}: line {line}: {name}{problem}")


class ComposeFile:
    def __init__(self, path: Path) -> None:
        self.text = read_text(path)
        try:
            root = yaml.compose(self.text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise InvalidRequest(f"{path}: line {line}: {error.problem}") from None
        except yaml.YAMLError as error:
            raise InvalidRequest(f"{path}: {error}") from None
        if not isinstance(root, MappingNode):
            raise InvalidRequest(f"{path}: line 1: a Compose file is a mapping, with `services`")
        self.root = Field(path, (), root)

    def variables(self) -> set[str]:
        """The variables that it takes from whoever runs it."""
        passed = self._names_alone("services.*.environment") | self._build_arguments()
        return variables_in(self.text) | passed

    def for_build(self) -> str:
        """The file without what only a running service needs, which may change or be secret."""
        found = self.root.find("services.*")
        services = _mapping({x.keys[-1]: _mapping(_only(x.node, _BUILD_KEYS)) for x in found})
        top = _only(self.root.node, {"secrets"}) | {"services": services}
        return yaml.serialize(_mapping(top), Dumper=yaml.SafeDumper)

    def build_variables(self) -> set[str]:
        return variables_in(self.for_build()) | self._build_arguments()

    def _build_arguments(self) -> set[str]:
        return self._names_alone("services.*.build.args")

    def _names_alone(self, pattern: str) -> set[str]:
        """Find the variables that a list or a mapping names without a value."""
        return {
            key if isinstance(parent.node, MappingNode) else child.text
            for parent in self.root.find(pattern)
            for key, child in parent.children.items()
            if child.node.tag.endswith(":null") or isinstance(parent.node, SequenceNode)
        }


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_SIZE:
            raise InvalidRequest(f"it is over its limit of {MAX_FILE_SIZE} bytes")
        return decode(path.read_bytes())
    except InvalidRequest as error:
        raise InvalidRequest(f"{path}: {error}") from None


def variables_in(text: str) -> set[str]:
    return set(_VARIABLE.findall(text))


def _children(node: Node) -> dict[str, Node]:
    if isinstance(node, SequenceNode):
        return {str(number): item for number, item in enumerate(node.value)}
    if isinstance(node, MappingNode):
        yaml.SafeLoader("").flatten_mapping(node)  # Resolves `<<: *anchor`.
        return {_text(key): value for key, value in node.value}
    return {}


def _only(node: Node, keys: set[str]) -> dict[str, Node]:
    return {key: value for key, value in _children(node).items() if key in keys}


def _mapping(children: Mapping[str, Node]) -> MappingNode:
    pairs = [(ScalarNode("tag:yaml.org,2002:str", key), node) for key, node in children.items()]
    return MappingNode("tag:yaml.org,2002:map", pairs)


def _text(node: Node) -> str:
    return str(node.value) if isinstance(node, ScalarNode) else ""
