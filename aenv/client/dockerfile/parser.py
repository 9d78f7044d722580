"""Splits a Dockerfile into stages of instructions, and checks what needs no variable. No I/O."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from e2b_dockerfile_utils import (
    DockerfileHeredoc,
    DockerfileInstruction,
    DockerfileSyntaxError,
    chomp_heredoc_content,
    parse_dockerfile_ast,
)
from pydantic import ValidationError

from aenv.errors import InvalidRequest

_COPY_FLAGS = {"chown", "chmod", "link", "exclude"}
_FLAGS = {
    "FROM": {"platform"},
    "COPY": _COPY_FLAGS | {"from", "parents"},
    "ADD": _COPY_FLAGS | {"checksum", "unpack"},
    "RUN": {"mount", "network", "security"},
    "HEALTHCHECK": {"interval", "timeout", "start-period", "start-interval", "retries"},
}
_REPEATABLE_FLAGS = {"mount", "exclude"}
_SYNTAX = re.compile(r"\A(?:#\s*(?:escape|check)\s*=.*\n)*#\s*syntax\s*=\s*(\S+)", re.IGNORECASE)
_DOCKERS_SYNTAX = re.compile(r"(.*/)?docker/dockerfile(-upstream)?([:@].*)?")


class LocatedError(InvalidRequest):
    """An error whose message already names its line."""


@dataclass(frozen=True)
class ParsedStage:
    start: DockerfileInstruction  # Its FROM.
    name: str | None
    instructions: list[DockerfileInstruction] = field(default_factory=list)


@dataclass(frozen=True)
class Dockerfile:
    escape: str
    arguments: list[DockerfileInstruction]  # Those before the first FROM.
    stages: list[ParsedStage]


class Flags:
    """The flags of an instruction, such as `--chown=app`."""

    def __init__(self, instruction: DockerfileInstruction) -> None:
        self._values: dict[str, list[str | None]] = {}
        for flag in instruction.flags:
            name, equals, value = flag.removeprefix("--").partition("=")
            if name not in _FLAGS.get(instruction.name, ()):
                raise ValueError(f"{instruction.name} --{name} is not supported")
            if name in self._values and name not in _REPEATABLE_FLAGS:
                raise ValueError(f"--{name} is given twice")
            self._values.setdefault(name, []).append(value if equals else None)

    def all(self, name: str) -> list[str]:
        if None in (values := self._values.get(name, [])):
            raise ValueError(f"--{name} needs a value, after an =")
        return [value or "" for value in values]

    def text(self, name: str) -> str:
        return "".join(self.all(name))

    def switch(self, name: str, *, default: bool = False) -> bool:
        return parse_switch(f"--{name}", *self._values[name]) if name in self._values else default


def parse_switch(name: str, value: str | None) -> bool:
    if value is not None and value.lower() not in ("true", "false"):
        raise ValueError(f"{name} takes true or false, not {value!r}")
    return value is None or value.lower() == "true"


def decode(content: bytes) -> str:
    """Decode a text file: UTF-8 or UTF-16, with any line endings."""
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(f"line {line}: the file is not in UTF-8") from None
    return re.sub(r"\r\n?", "\n", text)


def parse_dockerfile(text: str) -> Dockerfile:
    if (syntax := _SYNTAX.match(text)) and not _DOCKERS_SYNTAX.fullmatch(syntax[1]):
        line = syntax[0].count("\n") + 1
        raise LocatedError(f"line {line}: the syntax {syntax[1]} is not supported")
    try:
        tree = parse_dockerfile_ast(text)
    except DockerfileSyntaxError as error:
        message = re.sub("^Dockerfile parse error( on|:) ", "", str(error))
        if "unterminated heredoc" in message:
            message += "; its last line must be its name alone, with no space before or after"
        raise LocatedError(message) from None
    dockerfile = Dockerfile(tree.escape_token, [], [])
    for instruction in tree.instructions:
        with at_line(instruction.start_line):
            _check(instruction)
            if instruction.name == "FROM":
                dockerfile.stages.append(ParsedStage(instruction, _stage_name(instruction.args)))
            elif dockerfile.stages:
                dockerfile.stages[-1].instructions.append(instruction)
            elif instruction.name == "ARG":
                dockerfile.arguments.append(instruction)
            else:
                raise ValueError(f"{instruction.name} must come after FROM")
    if not dockerfile.stages:
        raise InvalidRequest("there is no FROM instruction")
    return dockerfile


def parse_trigger(text: str, line: int) -> DockerfileInstruction:
    """Parse what follows an ONBUILD, as if it stood at that line."""
    instructions = parse_dockerfile_ast(text).instructions
    if len(instructions) != 1 or instructions[0].name in ("FROM", "ONBUILD", "MAINTAINER"):
        raise ValueError(f"ONBUILD {text[:40]} is not allowed")
    _check(instruction := instructions[0])
    instruction.start_line = line
    return instruction


def body_of(document: DockerfileHeredoc) -> str:
    return chomp_heredoc_content(document.content) if document.chomp else document.content


@contextmanager
def at_line(line: int) -> Iterator[None]:
    """Report bad input that the body meets as an error of that line."""
    try:
        yield
    except LocatedError:
        raise
    except ValidationError as invalid:
        raise LocatedError(f"line {line}: {describe_invalid(invalid)}") from None
    except OSError as error:
        raise LocatedError(f"line {line}: cannot read {error.filename}: {error.strerror}") from None
    except (ValueError, InvalidRequest) as error:
        raise LocatedError(f"line {line}: {error}") from None


def describe_invalid(invalid: ValidationError) -> str:
    problem = invalid.errors()[0]
    where = "".join(f"invalid {part}: " for part in problem["loc"][:1])
    return where + problem["msg"].removeprefix("Value error, ")


def _check(instruction: DockerfileInstruction) -> None:
    Flags(instruction)
    if not instruction.args and instruction.name not in ("CMD", "ENTRYPOINT", "ONBUILD"):
        raise ValueError(f"{instruction.name} needs an argument")


def _stage_name(words: list[str]) -> str | None:
    if len(words) == 1:
        return None
    if len(words) != 3 or words[1].upper() != "AS":
        raise ValueError("FROM takes an image, and perhaps AS and a name")
    if not re.fullmatch(r"[a-z][a-z0-9_.-]*", name := words[2].lower()):
        raise ValueError(f"{words[2]} cannot name a stage: begin with a letter, and use no symbols")
    return name
