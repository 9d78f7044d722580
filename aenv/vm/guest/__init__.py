"""The guest agent's client (see docs/internals/agent.md). Of `vm`, it imports only `network`."""

from aenv.vm.guest.guest import Completed, Guest
from aenv.vm.guest.usage import Usage
from aenv.vm.guest.wire import PROTOCOL_VERSION

__all__ = ["PROTOCOL_VERSION", "Completed", "Guest", "Usage"]
