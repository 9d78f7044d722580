"""Parses a Dockerfile into the steps of a build. It does no I/O.

Words go to the node still in their quotes, since only it knows the image's variables.
"""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

from e2b_dockerfile_utils import (
    DockerfileHeredoc,
    DockerfileInstruction,
    DockerfileSyntaxError,
    ShellLex,
    chomp_heredoc_content,
    parse_dockerfile_ast,
    parse_heredoc,
)

from aenv.errors import InvalidRequest

_SUPPORTED = {"FROM", "ARG", "ENV", "RUN", "COPY", "ADD", "WORKDIR", "USER", "SHELL"}
_SUPPORTED |= {"CMD", "ENTRYPOINT"}
# They describe an image to tools that run it as a container, and change nothing in it.
_METADATA_INSTRUCTIONS = ("EXPOSE", "LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME")
_PLATFORM_ARGUMENTS = {
    side + name: value
    for side in ("TARGET", "BUILD")
    for name, value in {"PLATFORM": "linux/amd64", "OS": "linux", "ARCH": "amd64"}.items()
}
_FLAGS = {"FROM": {"platform"}, "COPY": {"chown", "chmod"}, "ADD": {"chown", "chmod"}}
_HINTS = {"HEALTHCHECK": "; give its command as --ready-cmd"}
_URL = re.compile(r"[a-z][a-z0-9+.-]*://|git@", re.IGNORECASE)


@dataclass(frozen=True)
class InlineFile:
    """A file that the Dockerfile itself holds, as a here-document."""

    name: str
    content: bytes


@dataclass(frozen=True)
class Step:
    line: int
    kind: str
    args: list[str]  # For COPY, those after the source.
    sources: list[str | InlineFile] = field(default_factory=list)
    is_add: bool = False


@dataclass(frozen=True)
class Dockerfile:
    image: str
    escape: str
    steps: list[Step]
    start_command: str | None
    warnings: list[str]


def decode(content: bytes) -> str:
    """Decode a text file: UTF-8 or UTF-16, with any line endings."""
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(f"line {line}: the file is not in UTF-8") from None
    return re.sub(r"\r\n?", "\n", text)


def parse_dockerfile(text: str, arguments: Mapping[str, str]) -> Dockerfile:
    """Parse it, with `arguments` as the values for its ARG instructions."""
    try:
        tree = parse_dockerfile_ast(text)
    except DockerfileSyntaxError as error:
        raise InvalidRequest(re.sub("^Dockerfile parse error( on|:) ", "", str(error))) from None
    reader = _Reader(tree.escape_token, arguments)
    for instruction in tree.instructions:
        try:
            reader.read(instruction)
        except ValueError as error:
            raise InvalidRequest(f"line {instruction.start_line}: {error}") from None
    if reader.image is None:
        raise InvalidRequest("there is no FROM instruction")
    unused = [f"no ARG takes --build-arg {name}" for name in arguments.keys() - reader.declared]
    warnings = [*reader.warnings, *sorted(unused)]
    start = reader.start_command()
    return Dockerfile(reader.image, tree.escape_token, reader.steps, start, warnings)


class _Reader:
    def __init__(self, escape: str, arguments: Mapping[str, str]) -> None:
        self.image: str | None = None
        self.steps: list[Step] = []
        self.warnings: list[str] = []
        self.declared: set[str] = set()
        self._escape = escape
        self._arguments = arguments
        self._before_from: dict[str, str] = {}
        self._variables = dict(_PLATFORM_ARGUMENTS)  # As far as they are known without the image.
        self._partly_known: set[str] = set()
        self._set_by_env: set[str] = set()
        self._shell: list[str] | None = None
        self._entrypoint: list[str] = []
        self._cmd: list[str] = []
        self._line = 0

    def start_command(self) -> str | None:
        return shlex.join(self._entrypoint + self._cmd) or None

    def read(self, instruction: DockerfileInstruction) -> None:
        name, args, self._line = instruction.name, instruction.args, instruction.start_line
        if name in _METADATA_INSTRUCTIONS:
            self.warnings.append(f"line {self._line}: {name} has no effect on a template")
            return
        if name not in _SUPPORTED:
            raise ValueError(f"the instruction {name[:40]} is not supported{_HINTS.get(name, '')}")
        if not args and name not in ("CMD", "ENTRYPOINT"):
            raise ValueError(f"{name} needs an argument")
        if self.image is None and name not in ("FROM", "ARG"):
            raise ValueError(f"{name} must come after FROM")
        flags = self._flags(instruction)
        match name:
            case "FROM":
                self._from(args, flags)
            case "ARG":
                self._arg(args)
            case "ENV":
                self._env(args[0::3], args[1::3])
            case "RUN":
                self._add("RUN", self._script(instruction))
            case "COPY" | "ADD":
                self._copy(instruction, flags)
            case "SHELL":
                if not instruction.json:
                    raise ValueError('SHELL takes a JSON list, like ["/bin/bash", "-c"]')
                self._shell = args
            case "CMD":
                self._cmd = self._argv(instruction)
            case "ENTRYPOINT":
                self._entrypoint = self._argv(instruction)
            case _:
                self._add(name, *args)

    def _flags(self, instruction: DockerfileInstruction) -> dict[str, str]:
        flags = dict(flag.removeprefix("--").partition("=")[::2] for flag in instruction.flags)
        if unknown := flags.keys() - _FLAGS.get(instruction.name, set()):
            raise ValueError(f"{instruction.name} --{min(unknown)} is not supported")
        return flags

    def _from(self, args: list[str], flags: Mapping[str, str]) -> None:
        if self.image is not None:
            raise ValueError("a second FROM (a multi-stage build) is not supported")
        if len(args) != 1 and (len(args) != 3 or args[1].upper() != "AS"):
            raise ValueError("FROM takes an image, and perhaps AS and a name")
        if (platform := self._expand(flags.get("platform", ""))) not in ("", "linux/amd64"):
            raise ValueError(f"the platform {platform} is not supported, only linux/amd64")
        self.image = self._expand(args[0])
        if self.image in ("", "scratch"):
            raise ValueError(f"FROM {self.image or 'an empty name'} is not supported")
        self._before_from, self._variables = self._variables, {}

    def _arg(self, args: list[str]) -> None:
        for arg in args:
            name, has_default, word = arg.partition("=")
            self.declared.add(name)
            if name in self._arguments:
                word = shlex.quote(self._arguments[name])
            elif not has_default and name in self._before_from:
                word = shlex.quote(self._before_from[name])
            elif not has_default:
                continue
            if name not in self._set_by_env:
                self._variables[name] = self._expand(word)
                if self.image is not None:
                    self._add("ARG", name, word)

    def _env(self, names: list[str], words: list[str]) -> None:
        pairs = dict(zip(map(self._expand, names), words, strict=True))
        from_image = {name for name, word in pairs.items() if self._needed_from_image(word)}
        self._partly_known = (self._partly_known - pairs.keys()) | from_image
        self._variables |= {name: self._expand(word) for name, word in pairs.items()}
        self._set_by_env.update(pairs)
        self._add("ENV", *(part for pair in pairs.items() for part in pair))

    def _script(self, instruction: DockerfileInstruction) -> str:
        if instruction.json:
            return shlex.join(instruction.args)
        script, documents = instruction.args[0], instruction.heredocs
        if len(documents) == 1 and parse_heredoc(script.strip()):
            script = _body(documents[0])
            if script.startswith("#!"):
                interpreter, _, _ = script[2:].partition("\n")
                return (
                    f"{shlex.join(interpreter.split(None, 1))} <(printf %s {shlex.quote(script)})"
                )
        else:
            script += "".join(f"\n{each.content}{each.name}" for each in documents)
        return shlex.join([*self._shell, script]) if self._shell else script

    def _argv(self, instruction: DockerfileInstruction) -> list[str]:
        """The words of a CMD or ENTRYPOINT. As in Docker, a shell ENTRYPOINT ignores CMD."""
        if instruction.json or not instruction.args:
            return instruction.args
        return [*(self._shell or ["/bin/bash", "-c"]), instruction.args[0]]

    def _copy(self, instruction: DockerfileInstruction, flags: Mapping[str, str]) -> None:
        *words, destination = instruction.args
        if not words:
            raise ValueError(f"{instruction.name} needs a source and a destination")
        if not re.fullmatch(r"([0-7]{3,4})?", mode := self._expand(flags.get("chmod", ""))):
            raise ValueError(f"--chmod={mode} is not supported; give an octal mode, like 0755")
        documents = iter(instruction.heredocs)
        sources: list[str | InlineFile] = []
        for word in words:
            if instruction.heredocs and parse_heredoc(word):
                sources.append(self._inline(next(documents)))
            elif _URL.match(source := self._expand(word)):
                raise ValueError(f"{instruction.name} of a URL is not supported; use RUN and curl")
            else:
                sources.append(source)
        args = [destination, flags.get("chown", "0"), mode]
        self.steps.append(Step(self._line, "COPY", args, sources, instruction.name == "ADD"))

    def _inline(self, document: DockerfileHeredoc) -> InlineFile:
        content = _body(document)
        if document.expand:
            if names := self._needed_from_image(content):
                raise ValueError(f"${min(names)} depends on the image; use RUN, or <<'EOF'")
            lexer = ShellLex("\\", skip_process_quotes=True, env=self._variables)
            content = lexer.process_word(content)
        return InlineFile(document.name, content.encode())

    def _needed_from_image(self, text: str) -> set[str]:
        used = set(re.findall(r"(?<!\\)\$\{?([A-Za-z_]\w*)", text))
        return used - ((self._variables.keys() | self.declared) - self._partly_known)

    def _add(self, kind: str, *args: str) -> None:
        self.steps.append(Step(self._line, kind, list(args)))

    def _expand(self, word: str) -> str:
        return ShellLex(self._escape, env=self._variables, skip_unset_env=False).process_word(word)


def _body(document: DockerfileHeredoc) -> str:
    return chomp_heredoc_content(document.content) if document.chomp else document.content
