"""Turns the parts of a request into a handler's models, or says what is wrong with them."""

from contextlib import suppress

from pydantic import BaseModel, ValidationError
from quart import request
from werkzeug.exceptions import RequestTimeout

from aenv.api.control.operations import Query
from aenv.api.exchange import Exchange
from aenv.config import MIB
from aenv.errors import InvalidRequest, TooLarge
from aenv.tasks import time_limit

MAX_BODY_SIZE = 1 * MIB
BODY_TIMEOUT = 60.0


async def parse(part: str, model: type[BaseModel], exchange: Exchange) -> BaseModel:
    """Validate the current request's `body`, `query` or `headers`."""
    try:
        if part == "body":
            return model.model_validate_json(await _read_body(exchange) or b"{}")
        if issubclass(model, Query):
            values = request.args.lists()
            return model.model_validate(
                {k: v if model.is_repeatable(k) else ",".join(v) for k, v in values}
            )
        return model.model_validate({name.lower(): value for name, value in request.headers})
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        where = ".".join(map(str, problem["loc"]))[:200]
        if problem["type"] == "extra_forbidden":
            raise InvalidRequest(f"unknown field {where!r} in the {part}") from None
        reason = problem["msg"].removeprefix("Value error, ")
        raise InvalidRequest(f"invalid {where or part}: {reason}") from None


async def _read_body(exchange: Exchange) -> bytearray:
    if (request.content_length or 0) <= MAX_BODY_SIZE:
        with suppress(TooLarge), time_limit(BODY_TIMEOUT, RequestTimeout()):
            return await exchange.read_all(MAX_BODY_SIZE)
    raise TooLarge(f"the body is over its limit of {MAX_BODY_SIZE} bytes")
