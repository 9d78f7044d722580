"""Every error that aenv raises on purpose. `aenv.api.statuses` turns them into statuses."""


class AenvError(Exception):
    """An expected failure, whose message names the cause and is fit to show."""


# The caller's fault.


class InvalidRequest(AenvError):
    """The request is malformed, or asks for something impossible."""


class Unauthenticated(AenvError):
    """A key, token, signature or user name is missing or wrong."""


class Forbidden(AenvError):
    """The caller may not do this."""


class NotFound(AenvError):
    """The thing named does not exist."""


class SandboxEnded(NotFound):
    """The sandbox ended recently."""

    team: str | None = None  # Only that team may be told so.

    def __init__(self, message: str, *, reason: str, last_snapshot_id: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.last_snapshot_id = last_snapshot_id


class Conflict(AenvError):
    """The thing is not in a state that allows this, or someone else changed it first."""


class AlreadyExists(Conflict):
    """The thing to be made is there already."""


class GuestUnresponsive(Conflict):
    """A capture, a restore or a volume's call needed the guest's help, and got none."""


class GuestStalled(GuestUnresponsive):
    """The guest cannot help until the host's disk has room for its writes."""


class NotComparable(AenvError):
    """A diff fails because of its base or of this node, and not because of what was changed."""


class TooLarge(AenvError):
    """The request is over a stated size limit."""


class Busy(AenvError):
    """A stated limit on a count is reached. A retry may succeed."""


class QuotaExceeded(Busy):
    """A team has all that it may have at once. Unlike with a lack of room, no node can help."""


class StorageQuotaExceeded(AenvError):
    """A team stores all that it may. Unlike with `Busy`, waiting does not help."""


class Unsupported(AenvError):
    """The request names a feature that aenv does not have."""


# The guest's fault.


class GuestError(AenvError):
    """The guest did not answer, or broke the agent's protocol."""


class GuestGone(GuestError):
    """The sandbox is not running, or stopped running during the call."""


class GuestDiskFull(GuestError):
    """The guest's file system has no room."""


class BadGateway(GuestError):
    """A server in the guest gave no valid reply."""


class PortClosed(BadGateway):
    """Nothing listens on that port in the guest."""


# Our fault, or the host's.


class HostError(AenvError):
    """The host lacks something, or the configuration is wrong. The message gives the fix."""


class Unavailable(AenvError):
    """The store or the block server cannot do it now. Nothing was lost."""


class Damaged(AenvError):
    """Stored bytes are missing or fail their hash."""


class NewerFormat(AenvError):
    """A later release of aenv wrote this."""


class VmmError(AenvError):
    """The VMM failed or refused a command."""
