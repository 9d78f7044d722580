"""The requests of envd's two services, in proto3's JSON form. No I/O."""

import base64
import json
from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from aenv.errors import InvalidRequest

MAX_MESSAGE_SIZE = 64 << 10  # It holds two paths, even with every byte escaped.
MAX_COMMAND_MESSAGE_SIZE = 8 << 20  # The guest takes 2 MiB of text, which escapes may triple.
MAX_INPUT_MESSAGE_SIZE = 32 << 20
MAX_NAME_LENGTH = 4096
MAX_ARGUMENTS = 1 << 16
MAX_VARIABLES = 1 << 14
# Long strings parse quickly, but millions of tiny values would stall the node.
MAX_PUNCTUATION = 1 << 19


def _from_base64(text: object) -> bytes:
    """Decode base64 in either alphabet, with or without padding."""
    if not isinstance(text, str):
        raise ValueError("expected base64")
    return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)


def _check_length(name: str) -> str:
    """Unlike `max_length`, this accepts the surrogates that stand for bytes in a file's name."""
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(f"limited to {MAX_NAME_LENGTH} characters")
    return name


Base64 = Annotated[bytes, BeforeValidator(_from_base64)]
Name = Annotated[str, AfterValidator(_check_length)]
Uint16 = Annotated[int, Field(ge=0, lt=1 << 16)]
Uint32 = Annotated[int, Field(ge=0, lt=1 << 32)]


class Message(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, frozen=True)

    max_size: ClassVar[int] = MAX_MESSAGE_SIZE
    """How much JSON is read for a request of this kind."""


M = TypeVar("M", bound=Message)


def _without_nulls(pairs: list[tuple[str, object]]) -> dict[str, object]:
    return {key: value for key, value in pairs if value is not None}


def parse(kind: type[M], encoded: bytes | bytearray) -> M:
    if sum(map(encoded.count, b",[{")) > MAX_PUNCTUATION:
        raise InvalidRequest(f"a message is limited to {MAX_PUNCTUATION} commas and brackets")
    try:
        return kind.model_validate(json.loads(encoded, object_pairs_hook=_without_nulls))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = ".".join(str(step)[:100] for step in first["loc"]) or "the message"
        raise InvalidRequest(f"{where}: {first['msg']}") from None
    except (ValueError, RecursionError):
        raise InvalidRequest("the message is not JSON") from None


# process.Process


class Config(Message):
    cmd: Name = ""
    args: list[str] = Field(default=[], max_length=MAX_ARGUMENTS, fail_fast=True)
    envs: dict[str, str] = Field(default={}, max_length=MAX_VARIABLES)
    cwd: Name | None = None


class Label(Message):
    """The description of a process that the agent stores, and that List returns."""

    config: Config
    tag: str | None = None


class Size(Message):
    cols: Uint16 = 0
    rows: Uint16 = 0


class Pty(Message):
    size: Size = Size()


class Start(Message):
    max_size = MAX_COMMAND_MESSAGE_SIZE

    process: Config
    pty: Pty | None = None
    tag: Name | None = None
    stdin: bool = True
    kill_tree: bool = False


class Selector(Message):
    pid: Uint32 | None = None
    tag: Name | None = None


class Selecting(Message):
    process: Selector


class Input(Message):
    stdin: Base64 | None = None
    pty: Base64 | None = None


class SendInput(Selecting):
    max_size = MAX_INPUT_MESSAGE_SIZE

    input: Input


class InputData(Message):
    input: Input


class StreamInput(Message):
    """One message of an input stream. With neither member, it is a keepalive."""

    max_size = MAX_INPUT_MESSAGE_SIZE

    start: Selecting | None = None
    data: InputData | None = None


class SendSignal(Selecting):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM", 9, 15]
    tree: bool = False


class Update(Selecting):
    pty: Pty | None = None


# filesystem.Filesystem


class PathRequest(Message):
    path: str = ""


class Move(Message):
    source: str = ""
    destination: str = ""


class ListDir(PathRequest):
    depth: Uint32 = 0


class WatchDir(PathRequest):
    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False


class WatcherRequest(Message):
    watcher_id: str = ""
