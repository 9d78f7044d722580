"""Declares operations. A handler's annotations give both its validation and its OpenAPI entry."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, TypeAdapter

from aenv.api.control.access import Access

T = TypeVar("T")
Handler = Callable[..., Awaitable[Any]]
H = TypeVar("H", bound=Handler)


class Body(BaseModel):
    """A JSON request body. An unknown field is rejected by name, never ignored."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class Query(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Headers(BaseModel):
    model_config = ConfigDict(frozen=True)


@dataclass(frozen=True)
class Reply(Generic[T]):
    """A handler's result with its own status or headers. Other handlers return bare content."""

    content: T
    status: int | None = None
    headers: dict[str, str] = field(default_factory=dict)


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

    @property
    def path_parameters(self) -> list[str]:
        return re.findall(r"{(\w+)}", self.path)


class Routes(list[Operation]):
    def route(self, method: str, path: str, access: Access, *statuses: int) -> Callable[[H], H]:
        assert isinstance(access, Access), f"{method} {path} needs a rule of access"

        def declare(handler: H) -> H:
            hints = get_type_hints(handler)
            inputs: dict[str, Any] = {
                name: hints[name] for name in ("body", "query", "headers") if name in hints
            }
            returned = hints["return"]
            content = get_args(returned)[0] if get_origin(returned) is Reply else returned
            output = None if content is type(None) else TypeAdapter(content)
            self.append(
                Operation(
                    method, path, statuses, handler, access, "caller" in hints, inputs, output
                )
            )
            return handler

        return declare
