"""E2B's envd protocol, spoken by the node on behalf of a guest's agent."""

from aenv.api.envd.caller import Target
from aenv.api.envd.routes import serve_envd

__all__ = ["Target", "serve_envd"]
