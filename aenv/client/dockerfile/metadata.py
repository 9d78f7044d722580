"""The instructions that change only an image's configuration. No I/O."""

import re
from collections.abc import Iterator

from e2b_dockerfile_utils import DockerfileInstruction, ShellLex

from aenv.client.dockerfile.parser import Flags, parse_trigger
from aenv.image_config import DEFAULT_SHELL, Health, ImageConfig

_PORTS = re.compile(r"(?:.*:)?(\d{1,5})(?:-(\d{1,5}))?(?:/(tcp|udp|sctp|))?", re.IGNORECASE)
_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_DURATION = rf"(\d+\.?\d*|\.\d+)({'|'.join(_NANOSECONDS)})"


def apply_metadata(
    config: ImageConfig, instruction: DockerfileInstruction, lexer: ShellLex
) -> ImageConfig:
    args, expand = instruction.args, lexer.process_word
    match instruction.name:
        case "CMD":
            return config.replace(Cmd=_argv(config, instruction))
        case "ENTRYPOINT":
            return config.replace(Entrypoint=_argv(config, instruction))
        case "SHELL":
            if not instruction.json:
                raise ValueError('SHELL takes a JSON list, like ["/bin/bash", "-c"]')
            return config.replace(Shell=args)
        case "USER":
            return config.replace(User=expand(args[0]))
        case "LABEL":
            return config.replace(Labels=(config.Labels or {}) | pairs_of(instruction, lexer))
        case "EXPOSE":
            ports = (x for arg in args for word in lexer.process_words(arg) for x in _ports(word))
            added: dict[str, object] = {port: {} for port in ports}
            return config.replace(ExposedPorts=(config.ExposedPorts or {}) | added)
        case "VOLUME":
            if not all(paths := [expand(arg.strip()) for arg in args]):
                raise ValueError("VOLUME cannot be empty")
            return config.replace(Volumes=(config.Volumes or {}) | {path: {} for path in paths})
        case "STOPSIGNAL":
            return config.replace(StopSignal=expand(args[0]))
        case "HEALTHCHECK":
            return config.replace(Healthcheck=_health(instruction))
        case "ONBUILD":
            trigger = instruction.original.strip()[len("ONBUILD") :].strip()
            if "<<" in trigger:
                raise ValueError("ONBUILD with a here-document is not supported")
            parse_trigger(trigger, instruction.start_line)
            return config.replace(OnBuild=[*(config.OnBuild or ()), trigger])
    assert instruction.name == "MAINTAINER", instruction.name
    return config


def pairs_of(instruction: DockerfileInstruction, lexer: ShellLex) -> dict[str, str]:
    """Expand the names and values of an ENV or a LABEL."""
    names, values = (map(lexer.process_word, instruction.args[n::3]) for n in (0, 1))
    if "" in (pairs := dict(zip(names, values, strict=True))):
        raise ValueError(f"{instruction.name} needs a name before each =")
    return pairs


def _argv(config: ImageConfig, instruction: DockerfileInstruction) -> list[str]:
    if instruction.json:
        return instruction.args
    return [*(config.Shell or DEFAULT_SHELL), *instruction.args]


def _ports(word: str) -> Iterator[str]:
    found = _PORTS.fullmatch(word)
    if not found or not int(found[1]) <= (last := int(found[2] or found[1])) < 1 << 16:
        raise ValueError(f"EXPOSE takes ports like 80, 53/udp or 8000-8009, not {word!r}")
    return (f"{port}/{(found[3] or 'tcp').lower()}" for port in range(int(found[1]), last + 1))


def _health(instruction: DockerfileInstruction) -> Health:
    flags, (kind, *command) = Flags(instruction), instruction.args
    if kind.upper() == "NONE" and not command:
        return Health(Test=["NONE"])
    if kind.upper() != "CMD" or not command:
        raise ValueError("HEALTHCHECK takes NONE, or CMD and a command")
    if not re.fullmatch(r"[0-9]{0,9}", retries := flags.text("retries")):
        raise ValueError(f"--retries={retries} is not a count")
    return Health(
        Test=["CMD" if instruction.json else "CMD-SHELL", *command],
        Interval=_nanoseconds(flags.text("interval")),
        Timeout=_nanoseconds(flags.text("timeout")),
        StartPeriod=_nanoseconds(flags.text("start-period")),
        StartInterval=_nanoseconds(flags.text("start-interval")),
        Retries=int(retries or 0) or None,
    )


def _nanoseconds(text: str) -> int | None:
    if len(text) > 100 or re.sub(_DURATION, "", text) not in ("", "0"):
        raise ValueError(f"{text[:100]!r} is not a duration, like 30s or 1m30s")
    parts = re.findall(_DURATION, text)
    return sum(round(float(number) * _NANOSECONDS[unit]) for number, unit in parts) or None
