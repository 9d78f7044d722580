"""The one place where errors become HTTP statuses and Connect codes."""

from aenv import errors
from aenv.errors import AenvError

# Harbor waits out a 429 only if it has the words "maximum number of concurrent", as E2B's do.
AT_CAPACITY = "at the maximum number of concurrent operations for now, so try again later"

_CONNECT_STATUS = {
    "invalid_argument": 400,
    "failed_precondition": 400,
    "unauthenticated": 401,
    "permission_denied": 403,
    "not_found": 404,
    "already_exists": 409,
    "resource_exhausted": 429,
    "internal": 500,
    "unimplemented": 501,
    "unavailable": 503,
}

# An error takes the row of its nearest class: its HTTP status and its Connect code.
_STATUSES: dict[type, tuple[int, str]] = {
    errors.InvalidRequest: (400, "invalid_argument"),
    errors.Unauthenticated: (401, "unauthenticated"),
    errors.Forbidden: (403, "permission_denied"),
    errors.NotFound: (404, "not_found"),
    errors.Conflict: (409, "failed_precondition"),
    errors.AlreadyExists: (409, "already_exists"),
    errors.TooLarge: (413, "invalid_argument"),
    errors.NotComparable: (424, "failed_precondition"),
    errors.Busy: (429, "resource_exhausted"),
    errors.Unsupported: (501, "unimplemented"),
    errors.GuestGone: (502, "unavailable"),
    errors.BadGateway: (502, "unavailable"),
    errors.Unavailable: (503, "unavailable"),
    errors.GuestDiskFull: (507, "resource_exhausted"),
    errors.StorageQuotaExceeded: (507, "resource_exhausted"),
    AenvError: (500, "internal"),
}


def _look_up(error: AenvError) -> tuple[int, str]:
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


def http_status(error: AenvError) -> int:
    return _look_up(error)[0]


def connect_code(error: AenvError) -> tuple[str, int]:
    """The error's Connect code, and the HTTP status of a unary reply with that code."""
    code = _look_up(error)[1]
    return code, _CONNECT_STATUS[code]


def error_body(error: AenvError) -> dict[str, object]:
    body: dict[str, object] = {"code": http_status(error), "message": str(error)}
    if isinstance(error, errors.Busy):
        body["message"] = f"{error}; {AT_CAPACITY}"
    if isinstance(error, errors.SandboxEnded):
        body |= {"endReason": error.reason, "lastSnapshotID": error.last_snapshot_id}
    if isinstance(error, errors.GuestUnresponsive):
        body["error_code"] = "sandbox_snapshot_guest_agent_unresponsive"
    return body
