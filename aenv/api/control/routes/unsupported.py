"""Routes of E2B's that aenv does not have. Each answers 501, and names the feature."""

from aenv.api.control.access import OPEN
from aenv.api.control.operations import Routes
from aenv.api.control.services import Services
from aenv.errors import Unsupported

routes = Routes()

_FEATURES = {
    "volumes": {
        "/volumes": "GET POST",
        "/volumes/{id}": "GET DELETE",
        "/volumecontent/{id}/{kind}": "GET PUT POST PATCH DELETE",
    },
}


def _declare(feature: str, method: str, path: str) -> None:
    async def refuse(services: Services, **_: str) -> None:
        raise Unsupported(f"{feature} are not supported")

    refuse.__doc__ = f"Refused: {feature} are not supported."
    routes.route(method, path, OPEN, 501)(refuse)


for _feature, _paths in _FEATURES.items():
    for _path, _methods in _paths.items():
        for _method in _methods.split():
            _declare(_feature, _method, _path)
