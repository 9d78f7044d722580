"""Routes of the files in a volume."""

from aenv.api.control.operations import Routes

routes = Routes()
