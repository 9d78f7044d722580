"""The node's components that every build uses."""

from dataclasses import dataclass

from aenv.config import Config
from aenv.sandbox.host import Host
from aenv.teams import TeamScoped
from aenv.template.boot import TemplateBooter
from aenv.template.builds.build_machines import BuildMachines
from aenv.template.builds.uploads import Uploads
from aenv.template.catalog import Catalog
from aenv.template.images.converter import ImageConverter
from aenv.template.snapshot_cache import SnapshotCache


@dataclass(frozen=True)
class BuildServices(TeamScoped):
    config: Config
    host: Host
    catalog: Catalog
    cache: SnapshotCache
    booter: TemplateBooter
    images: ImageConverter
    uploads: Uploads
    machines: BuildMachines
