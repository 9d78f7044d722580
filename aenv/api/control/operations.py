"""Declares operations. A handler's annotations give both its validation and its OpenAPI entry."""

import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, TypeAdapter

from aenv.api.control.access import Access
from aenv.api.control.downloads import Download
from aenv.api.exchange import Exchange

T = TypeVar("T")
Handler = Callable[..., Awaitable[Any]]
H = TypeVar("H", bound=Handler)


class Body(BaseModel):
    """A JSON request body. An unknown field is rejected by name, never ignored."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class Repeatable:
    """Marks a list in a query. Other fields get a repeated parameter joined by commas."""


class Query(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def is_repeatable(cls, name: str) -> bool:
        return name in cls.model_fields and Repeatable in cls.model_fields[name].metadata

    @property
    def access(self) -> Access | None:
        """The rule for a request with these values, if it is stricter than its route's."""
        return None


class Headers(BaseModel):
    model_config = ConfigDict(frozen=True)


@dataclass(frozen=True)
class Reply(Generic[T]):
    """A handler's result with its own status or headers. Other handlers return bare content."""

    content: T
    status: int | None = None
    headers: dict[str, str] = field(default_factory=dict)

    def with_unreachable(self, node_ids: list[str]) -> Self:
        """Name the nodes that did not answer, in a header, since the SDKs need a bare list."""
        if node_ids:
            self.headers["X-Unreachable-Nodes"] = ",".join(sorted(node_ids))
        return self


class Streamed(Generic[T]):
    """A handler's parameter `reply`, through which it sends its body. As JSON, that is a `T`."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def open(self, media_type: str) -> Download:
        return Download(self._exchange, media_type)


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    statuses: tuple[int, ...]
    handler: Handler
    access: Access
    takes_caller: bool
    # The models of the handler's parameters `body`, `query` and `headers`, where it has them.
    inputs: dict[str, type[BaseModel]]
    output: TypeAdapter[Any] | None
    media_types: tuple[str, ...]  # Of its reply, if that is `Streamed`.
    accepts: tuple[str, ...]  # The media types of its body, if that is an `Upload`.

    @property
    def path_parameters(self) -> list[str]:
        return re.findall(r"{(\w+)}", self.path)


class Routes(list[Operation]):
    def route(
        self,
        method: str,
        path: str,
        access: Access,
        *statuses: int,
        media_types: Iterable[str] = (),
        accepts: Iterable[str] = (),
    ) -> Callable[[H], H]:
        assert isinstance(access, Access), f"{method} {path} needs a rule of access"

        def declare(handler: H) -> H:
            hints = get_type_hints(handler)
            inputs: dict[str, Any] = {
                name: hints[name] for name in ("body", "query", "headers") if name in hints
            }
            returned = hints["reply" if media_types else "return"]
            is_wrapped = get_origin(returned) in (Reply, Streamed)
            content = get_args(returned)[0] if is_wrapped else returned
            output = None if content is type(None) else TypeAdapter(content)
            described = "caller" in hints, inputs, output, tuple(media_types), tuple(accepts)
            self.append(Operation(method, path, statuses, handler, access, *described))
            return handler

        return declare
