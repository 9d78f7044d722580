"""The route that gives a sandbox's history."""

from aenv.api.control.operations import Routes

routes = Routes()
