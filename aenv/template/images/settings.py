"""Converts between an image's configuration and a guest's settings. No I/O."""

import posixpath

from aenv.image_config import ImageConfig
from aenv.storage.records import GuestSettings


def with_image_config(guest: GuestSettings, config: ImageConfig) -> GuestSettings:
    rest = config.replace(Env=None, User=None, WorkingDir=None)
    return guest.replace(
        env=config.env,
        user=config.User or "root",
        workdir=posixpath.join("/", config.WorkingDir) if config.WorkingDir else None,
        image_config=rest.model_dump_json(exclude_none=True),
    )


def image_config_of(guest: GuestSettings) -> ImageConfig:
    return ImageConfig.model_validate_json(guest.image_config).replace(
        Env=[f"{name}={value}" for name, value in guest.env.items()],
        User=None if guest.user == "root" else guest.user,
        WorkingDir=guest.workdir,
    )
