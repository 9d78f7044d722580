"""Checks a task's Compose files for what cannot work in a sandbox, and picks what its build needs.

Docker's own Compose runs them. But it would make an empty folder for a file that lies only on the
client, and the task would then fail without a word.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml
from e2b_dockerfile_utils import ShellLex
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from aenv.client.dockerfile.parser import decode
from aenv.client.dockerfile.planner import PLATFORMS
from aenv.errors import InvalidRequest

PROJECT_FOLDER = "/task/environment"
MAX_FILE_SIZE = 4 << 20

# These stand for the sandbox's own, as they would for any Linux host's.
_HOST_PATHS = (
    *("/dev", "/proc", "/sys", "/run", "/var/run", "/tmp", "/logs", "/lib/modules"),
    *("/etc/localtime", "/etc/timezone", PROJECT_FOLDER),
)
_BUILD_KEYS = {"image", "build", "platform", "pull_policy", "profiles", "extends"}
_UNSUPPORTED = (
    *("gpus", "models", "provider", "credential_spec", "external_links", "build.ssh"),
    "deploy.resources.reservations.devices",
)
_PATHS = (
    *("build", "build.context", "build.additional_contexts.*", "extends.file", "label_file"),
    *("env_file", "env_file.*", "env_file.*.path", "volumes.*.source"),
)
_TOP_PATHS = ("include.*", "include.*.path", "secrets.*.file", "configs.*.file")
_EXTERNAL = tuple(f"{kind}.*.external" for kind in ("networks", "volumes", "secrets", "configs"))
_VARIABLE = re.compile(r"(?<!\$)\$\{?([A-Za-z_]\w*)")


class ComposeFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if path.stat().st_size > MAX_FILE_SIZE:
                raise InvalidRequest(f"it is over its limit of {MAX_FILE_SIZE} bytes")
            self.text = decode(path.read_bytes())
            root = yaml.compose(self.text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise InvalidRequest(f"{path}: line {line}: {error.problem}") from None
        except (yaml.YAMLError, InvalidRequest) as error:
            raise InvalidRequest(f"{path}: {error}") from None
        if not isinstance(root, MappingNode):
            raise InvalidRequest(f"{path}: line 1: a Compose file is a mapping, with `services`")
        self._root = root

    def variables(self) -> set[str]:
        """The variables that it takes from whoever runs it."""
        passed = self._names_alone("services.*.environment") | self.build_arguments()
        return variables_in(self.text) | passed

    def build_arguments(self) -> set[str]:
        """The variables that it passes on to builds by their names alone."""
        return self._names_alone("services.*.build.args")

    def limits_memory_of(self, service: str) -> bool:
        keys = "mem_limit", "deploy.resources.limits.memory"
        return any(_find(self._root, *(f"services.{service}.{key}" for key in keys)))

    def for_build(self) -> str:
        """The file without what only a running service needs, which may change or be secret."""
        found = _find(self._root, "services.*")
        services = _mapping({name: _mapping(_only(x, _BUILD_KEYS)) for name, _, x in found})
        top = _only(self._root, {"include", "secrets"}) | {"services": services}
        return yaml.serialize(_mapping(top), Dumper=yaml.SafeDumper)

    def check(self, env: Mapping[str, str]) -> None:
        for node, problem in self._problems(env):
            raise InvalidRequest(f"{self.path}: line {node.start_mark.line + 1}: {problem}")

    def _names_alone(self, pattern: str) -> set[str]:
        """Find the variables that a list or a mapping names without a value."""
        return {
            key if isinstance(parent, MappingNode) else _text(node)
            for _, _, parent in _find(self._root, pattern)
            for key, node in _children(parent).items()
            if node.tag.endswith(":null") or isinstance(parent, SequenceNode)
        }

    def _problems(self, env: Mapping[str, str]) -> Iterator[tuple[Node, str]]:
        lexer = ShellLex("\0", skip_process_quotes=True, env=env, skip_unset_env=False)

        def find(*patterns: str) -> Iterator[tuple[str, Node, str]]:
            for _, name, node in _find(self._root, *patterns):
                try:
                    yield name, node, lexer.process_word(_text(node).replace("$$", ""))
                except ValueError:  # Compose reports a variable that is required.
                    continue

        def in_services(*patterns: str) -> Iterator[tuple[str, Node, str]]:
            return find(*(f"services.*.{pattern}" for pattern in patterns))

        for name, node, _ in in_services(*_UNSUPPORTED):
            yield node, f"{name} is not supported"
        for name, node, value in in_services("runtime"):
            if value != "runc":
                yield node, f"{name}: {value} is not supported"
        for name, node, value in in_services("platform", "build.platforms.*"):
            if value.lower() not in PLATFORMS:
                yield node, f"{name}: {value} is not supported, only {PLATFORMS[0]}"
        for name, node, value in in_services("extra_hosts.*"):
            if value.endswith("host-gateway"):
                yield node, f"{name}: host-gateway is not supported, as no service runs on the host"
        for name, node, value in find(*_EXTERNAL):
            if value.lower() != "false":
                yield node, f"{name} is not supported, as the sandbox has only what the task makes"
        short = ((n, x, v.split(":")[0]) for n, x, v in in_services("volumes.*") if ":" in v)
        for name, node, value in (*find(*_TOP_PATHS), *in_services(*_PATHS), *short):
            path = posixpath.normpath(posixpath.join(PROJECT_FOLDER, value))
            is_known = any(f"{path}/".startswith(f"{folder}/") for folder in _HOST_PATHS)
            if value.startswith("~") or not is_known:
                yield node, f"{name}: {value} is not supported, as it is outside environment/"


def variables_in(text: str) -> set[str]:
    return set(_VARIABLE.findall(text))


def _find(node: Node, *patterns: str) -> Iterator[tuple[str, str, Node]]:
    """Yield the last key, the whole path and the node of each match. `*` is any key or item."""
    for pattern in patterns:
        found = [("", "", node)]
        for part in pattern.split("."):
            found = [
                (key, f"{path}.{key}".lstrip("."), child)
                for _, path, parent in found
                for key, child in _children(parent).items()
                if part in ("*", key)
            ]
        yield from found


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
