"""The node's side of the guest agent. docs/internals/agent.md describes the protocol."""

from aenv.vm.guest.guest import Completed, Guest
from aenv.vm.guest.usage import Usage
from aenv.vm.guest.wire import PROTOCOL_VERSION

__all__ = ["PROTOCOL_VERSION", "Completed", "Guest", "Usage"]
