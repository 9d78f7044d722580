"""Declares operations. A handler's annotations give both its validation and its OpenAPI entry."""

import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from types import NoneType
from typing import Any, Generic, Self, TypeVar, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, TypeAdapter

from aenv.api.control.access import Access
from aenv.api.control.downloads import Download
from aenv.api.exchange import Exchange

T = TypeVar("T")
Handler = Callable[..., Awaitable[Any]]
H = TypeVar("H", bound=Handler)


class _Input(BaseModel):
    # Each process of a node loads every model, and uses few.
    model_config = ConfigDict(frozen=True, defer_build=True)


class Body(_Input):
    """A JSON request body. An unknown field is rejected by name, never ignored."""

    model_config = ConfigDict(extra="forbid", strict=True)


class Repeatable:
    """Marks a list in a query. Other fields get a repeated parameter joined by commas."""


class Query(_Input):
    model_config = ConfigDict(extra="forbid")

    @classmethod
    def is_repeatable(cls, name: str) -> bool:
        return name in cls.model_fields and Repeatable in cls.model_fields[name].metadata

    @property
    def access(self) -> Access | None:
        """The rule for a request with these values, if it is stricter than its route's."""
        return None


class Headers(_Input):
    """The headers that a handler reads. Others are ignored."""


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
    result_type: Any  # What its reply holds as JSON, or `NoneType`.
    media_types: tuple[str, ...]  # Of its reply, if that is `Streamed`.
    accepts: tuple[str, ...]  # The media types of its body, if that is an `Upload`.

    @cached_property
    def output(self) -> TypeAdapter[Any] | None:
        return None if self.result_type is NoneType else TypeAdapter(self.result_type)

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
            described = "caller" in hints, inputs, content, tuple(media_types), tuple(accepts)
            self.append(Operation(method, path, statuses, handler, access, *described))
            return handler

        return declare
