"""Routes of volumes and their versions."""

from aenv.api.control.operations import Routes

routes = Routes()
