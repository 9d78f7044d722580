"""A node's settings: defaults, then one TOML file, then `AENV_*` variables, then flags."""

import difflib
import logging
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from ipaddress import IPv4Network
from pathlib import Path
from typing import Annotated, Literal, NamedTuple
from urllib.parse import unquote

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from aenv.errors import HostError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
MIN_VOLUME_SIZE, MAX_VOLUME_SIZE = 16 * MIB, 4096 * GIB
QEMU_CODE_CACHE = 48 * MIB
DEFAULT_FILE = Path("/etc/aenv/config.toml")

_BYTES = {"B": 1, "KiB": KIB, "MiB": MIB, "GiB": GIB, "TiB": 1 << 40}
_BYTES |= {"kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}

# The other CPUs are the guests' and the VMMs', and each worker takes memory.
CPUS_PER_WORKER, MAX_DEFAULT_WORKERS, MAX_WORKERS = 4, 32, 64

TYPO_SIMILARITY = 0.75
_OTHER_VARIABLES = "AENV_CONFIG", "AENV_FIRECRACKER"
# The tests' variables, and those that Kubernetes gives every pod beside a Service named aenv.
_IGNORED = re.compile(r"AENV_(TEST_\w+|FAULT\w+|SEEDS|OUTER_VM|\w*SERVICE_\w+|\w*PORT_\d\w+)")

log = logging.getLogger(__name__)


def _with_unit(units: Mapping[str, int], example: str) -> Callable[[object], int]:
    scales = {unit.lower(): scale for unit, scale in units.items()}

    def parse(value: object) -> int:
        found = re.fullmatch(r"\s*(\d{1,20}(?:\.\d+)?)\s*([a-z]+)\s*", str(value).lower())
        if not found or found[2] not in scales:
            raise ValueError(f'needs a number and one of {", ".join(units)}, like "{example}"')
        return round(float(found[1]) * scales[found[2]])

    return parse


def _in_largest_unit(units: Mapping[str, int]) -> PlainSerializer:
    def serialize(amount: int) -> str:
        exact = (
            unit for unit in units if amount % units[unit] == 0 and units[unit] <= max(amount, 1)
        )
        unit = max(exact, key=units.__getitem__)
        return f"{amount // units[unit]}{unit}"

    return PlainSerializer(serialize, when_used="json")


parse_size, parse_duration = _with_unit(_BYTES, "512MiB"), _with_unit(_SECONDS, "12h")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(value: object) -> Address:
    found = re.fullmatch(r"(?:\[(.+)\]|([^:\s]+)):(\d{1,5})", str(value).strip())
    if not found or int(found[3]) > 65535:
        raise ValueError('needs HOST:PORT, like "127.0.0.1:8000"')
    return Address(found[1] or found[2], int(found[3]))


def _split_commas(value: object) -> object:
    """Split a string into a list, since an environment variable cannot hold one."""
    return value.replace(",", " ").split() if isinstance(value, str) else value


Durability = Literal["committed", "sealed"]
LogFormat = Literal["text", "json"]
Size = Annotated[int, BeforeValidator(parse_size), _in_largest_unit(_BYTES)]
Duration = Annotated[int, BeforeValidator(parse_duration), _in_largest_unit(_SECONDS)]
HostAndPort = Annotated[
    Address, BeforeValidator(parse_address), PlainSerializer(str, when_used="json")
]
Registry = Annotated[str, Field(pattern=r"^[\w.:\[\]-]+$")]
Mirror = Annotated[str, Field(pattern=r"^([\w.:\[\]-]+=)?[\w.:\[\]-]+(/[\w.-]+)*$")]
Networks = Annotated[tuple[IPv4Network, ...], BeforeValidator(_split_commas)]
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Config(BaseModel):
    """A node's validated settings. docs/reference/configuration.md explains each key."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    home: AbsolutePath = Path("/var/lib/aenv/node")
    assets: AbsolutePath = Path("/var/lib/aenv/assets")
    store: str | None = Field(None, min_length=1)
    listen: HostAndPort = Address("127.0.0.1", 8000)
    domain: str = Field("localhost", pattern=r"^[a-z0-9-]+(\.[a-z0-9-]+)*(:[0-9]{1,5})?$")
    tls: bool = False
    tls_certificate: AbsolutePath | None = None
    tls_key: AbsolutePath | None = None
    cluster: HostAndPort | None = None
    frames_port: int = Field(0, ge=0, le=65535)
    peer_frames: bool = True
    spread_forks: bool = False
    vmm: Literal["auto", "firecracker", "qemu"] = "auto"
    qemu_code_cache: Size = Field(QEMU_CODE_CACHE, ge=16 * MIB, le=256 * MIB, multiple_of=MIB)
    cache_size: Size = Field(20 * GIB, ge=16 * MIB)
    max_sandboxes: int = Field(1000, ge=1, le=16000)
    memory_reserve: Size | None = None
    disk_reserve: Size | None = None
    stop_timeout: Duration = Field(10 * _SECONDS["m"], ge=1)
    workers: int | None = Field(None, ge=1, le=MAX_WORKERS)
    room_timeout: Duration = Field(5, le=300)
    pool_size: int = Field(8, ge=0, le=256)
    keep_stopped: Duration = Field(10, le=_SECONDS["h"])
    reclaim_after: Duration = 30
    sleep_after: Duration = 10
    durability: Durability = "committed"
    base_cpus: int = Field(2, ge=1, le=32)
    base_memory: Size = Field(512 * MIB, ge=128 * MIB, multiple_of=2 * MIB)
    max_disk_rate: Size | None = Field(None, ge=MIB, le=1024 * GIB)
    max_network_rate: Size | None = Field(None, ge=64 * KIB, lt=4 * GIB)
    guests_may_reach: Networks = ()
    guests_may_not_reach: Networks = ()
    egress_ca_file: AbsolutePath | None = None
    secrets_key_file: AbsolutePath | None = None
    audit_retention: Duration = Field(90 * _SECONDS["d"], ge=_SECONDS["d"])
    history_size: Size = Field(4 * MIB, le=16 * MIB)
    history_retention: Duration = 7 * _SECONDS["d"]
    on_timeout: Literal["pause", "kill"] = "pause"
    paused_retention: Duration = Field(7 * _SECONDS["d"], ge=1)
    gc_interval: Duration = Field(_SECONDS["h"], ge=1)
    build_cache_retention: Duration = Field(30 * _SECONDS["d"], ge=_SECONDS["d"])
    metrics_interval: Duration = Field(5, ge=1)
    log_format: LogFormat = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    hook_url: str | None = Field(None, pattern=r"^https?://[!-.0-~]+(/[!-~]*)?$")
    hook_timeout: Duration = Field(10, ge=1, le=120)
    max_builds: int = Field(8, ge=1, le=1000)
    build_timeout: Duration = Field(6 * _SECONDS["h"], ge=1)
    build_memory: Size = Field(2 * GIB, ge=256 * MIB, le=256 * GIB, multiple_of=2 * MIB)
    ready_timeout: Duration = Field(10 * _SECONDS["m"], ge=1)
    max_image_size: Size = Field(256 * GIB, ge=256 * MIB, multiple_of=MIB)
    volume_size: Size = Field(64 * GIB, ge=MIN_VOLUME_SIZE, le=MAX_VOLUME_SIZE, multiple_of=MIB)
    image_tag_ttl: Duration = Field(5 * _SECONDS["m"], ge=0)
    registry_credentials: AbsolutePath | None = None
    registry_mirrors: Annotated[tuple[Mirror, ...], BeforeValidator(_split_commas)] = ()
    insecure_registries: Annotated[tuple[Registry, ...], BeforeValidator(_split_commas)] = ()
    image_metadata_key: str | None = Field(None, min_length=1)

    @field_validator("tls_key")
    @classmethod
    def _needs_certificate(cls, key: Path | None, info: ValidationInfo) -> Path | None:
        if info.data.get("tls_certificate") is None:
            raise ValueError("needs tls_certificate too")
        return key

    @field_validator("tls")
    @classmethod
    def _needs_domain(cls, tls: bool, info: ValidationInfo) -> bool:
        if tls and "." not in info.data.get("domain", ""):
            raise ValueError('needs a domain with a dot in it, like domain = "aenv.localhost"')
        return tls

    @property
    def worker_count(self) -> int:
        cpus = len(os.sched_getaffinity(0))
        return self.workers or min(max(1, cpus // CPUS_PER_WORKER), MAX_DEFAULT_WORKERS)

    @property
    def store_location(self) -> str:
        if self.store is None:
            return str(self.home / "store")
        return self.store if "://" in self.store else str(Path(self.store).expanduser().absolute())


class Setting(NamedTuple):
    value: object
    origin: str  # A file, a variable or a flag.


def load_config(path: Path | None = None, **flags: object) -> Config:
    """Read and validate the settings. Flags that are None were not given."""
    return validate(gather_settings(path, **flags))


def gather_settings(path: Path | None = None, **flags: object) -> dict[str, Setting]:
    if path is None and (named := os.environ.get("AENV_CONFIG", "").strip()):
        path = Path(named)
    if path is None and DEFAULT_FILE.exists():
        path = DEFAULT_FILE

    settings: dict[str, Setting] = {}
    if path is not None:
        settings |= {key: Setting(value, str(path)) for key, value in _read_file(path).items()}
    settings |= _read_variables()
    settings |= {key: Setting(flag, f"--{key}") for key, flag in flags.items() if flag is not None}
    return settings


def validate(settings: Mapping[str, Setting]) -> Config:
    try:
        return Config.model_validate({key: setting.value for key, setting in settings.items()})
    except ValidationError as invalid:
        problem = invalid.errors()[0]
    key = str(problem["loc"][0])
    value, origin = settings[key]
    if problem["type"] == "extra_forbidden":
        if isinstance(value, dict):
            raise HostError(f"{origin}: the file has no sections; remove the line [{key}]")
        nearest = _nearest(key.lower(), Config.model_fields)
        raise HostError(f"{origin}: unknown key {key!r}; did you mean {nearest!r}?")
    what = key if may_hold_secret(value) else f"{key} = {value!r}"
    message = problem["msg"].removeprefix("Value error, ")
    for bound in problem.get("ctx", {}).values():
        if isinstance(bound, int):
            message = message.replace(str(bound), _as_written(key, bound))
    raise HostError(f"{origin}: {what}: {message}")


def _as_written(key: str, amount: int) -> str:
    """Give an amount of a setting with its unit, if it has one."""
    changed = Config().model_copy(update={key: amount})
    return str(changed.model_dump(mode="json", include={key}, warnings=False)[key])


def may_hold_secret(value: object) -> bool:
    """Detect a URL with a login or an unknown query parameter. No other setting is secret."""
    text = unquote(str(value))
    if "://" not in text:
        return False
    return "@" in text or bool(re.search(r"[?&](?!region=|endpoint=)", text))


def _read_variables() -> dict[str, Setting]:
    keys = {f"AENV_{key.upper()}": key for key in Config.model_fields}
    settings = {}
    for variable, value in sorted(os.environ.items()):
        if variable in keys:
            if value := value.strip():  # A file of variables with CRLF leaves the CR in each.
                settings[keys[variable]] = Setting(value, variable)
        elif variable.upper().startswith("AENV_") and not _is_ignored(variable, value):
            _report_unknown(variable, [*keys, *_OTHER_VARIABLES])
    return settings


def _is_ignored(variable: str, value: str) -> bool:
    is_kubernetes_link = variable == "AENV_PORT" and "://" in value
    return variable in _OTHER_VARIABLES or is_kubernetes_link or bool(_IGNORED.fullmatch(variable))


def _report_unknown(variable: str, known: Iterable[str]) -> None:
    """Refuse a likely typo, and only warn otherwise: other programs share the environment."""
    name, names = variable.upper().removeprefix("AENV_"), [x.removeprefix("AENV_") for x in known]
    nearest = _nearest(name, names)
    if difflib.SequenceMatcher(None, name, nearest).ratio() >= TYPO_SIMILARITY:
        raise HostError(f"unknown variable {variable}; did you mean AENV_{nearest}?")
    log.warning(
        "the variable %s is no setting, and is ignored; the nearest is AENV_%s", variable, nearest
    )


def _nearest(name: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(name, known, n=1, cutoff=0)[0]


def _read_file(path: Path) -> dict[str, object]:
    try:
        content = path.read_bytes()
        # Windows editors save with a byte order mark, and PowerShell as UTF-16.
        encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        return tomllib.loads(content.decode(encoding))
    except OSError as error:
        raise HostError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise HostError(f"{path} is not TOML in UTF-8: {error}") from None
