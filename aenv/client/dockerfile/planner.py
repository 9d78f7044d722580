"""Turns a Dockerfile into a plan: picks the stages that the target needs, and orders them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from e2b_dockerfile_utils import ShellLex
from pydantic import ValidationError

from aenv.build_plan import MAX_STAGES, Plan, Stage
from aenv.client.dockerfile.context import Context, Selection
from aenv.client.dockerfile.parser import (
    Dockerfile,
    Flags,
    at_line,
    describe_invalid,
    parse_trigger,
)
from aenv.client.dockerfile.stage import StageEvaluator, declarations
from aenv.errors import InvalidRequest
from aenv.image_config import ImageConfig

PLATFORMS = ("linux/amd64", "linux/amd64/v1", "linux/x86_64", "amd64", "x86_64", "linux")
MAX_DEPTH = 100  # Of stages that each need another.

_PLATFORM = {"PLATFORM": "linux/amd64", "OS": "linux", "ARCH": "amd64"}
_PLATFORM |= {"VARIANT": "", "OSVERSION": ""}
_PROXIES = ("http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy")


class Base(NamedTuple):
    """What a FROM names: a stage without steps, and its configuration."""

    stage: Stage
    config: ImageConfig


class Upload(NamedTuple):
    files: Selection
    line: int


@dataclass(frozen=True)
class Options:
    arguments: Mapping[str, str] = field(default_factory=dict)
    target: str | None = None
    secrets: Collection[str] = ()


@dataclass(frozen=True)
class Planned:
    plan: Plan
    uploads: dict[str, Upload]  # By their hashes.
    sets_command: bool  # Whether its CMD or ENTRYPOINT is the Dockerfile's own.
    warnings: list[str]


class _Result(NamedTuple):
    position: int
    config: ImageConfig
    variables: Mapping[str, str]
    sets_command: bool


def make_plan(
    dockerfile: Dockerfile, context: Context, find_base: Callable[[str], Base], options: Options
) -> Planned:
    return _Planner(dockerfile, context, find_base, options).run()


class _Planner:
    def __init__(
        self,
        dockerfile: Dockerfile,
        context: Context,
        find_base: Callable[[str], Base],
        options: Options,
    ) -> None:
        self.escape = dockerfile.escape
        self.context = context
        given = {name.lower(): value for name, value in options.arguments.items()}
        proxies = [name for name in _PROXIES if given.get(name)]
        self.proxies = [f"{x}={given[name]}" for name in proxies for x in (name.upper(), name)]
        self._dockerfile = dockerfile
        self._find_base = find_base
        self._options = options
        self._numbers = {stage.name: n for n, stage in enumerate(dockerfile.stages) if stage.name}
        self._globals = {s + k: v for s in ("TARGET", "BUILD") for k, v in _PLATFORM.items()}
        self._global_lexer = ShellLex(self.escape, env=self._globals, skip_unset_env=False)
        self._stages: list[Stage] = []
        self._uploads: dict[str, Upload] = {}
        self._results: dict[int, _Result] = {}
        self._images: dict[str, Base] = {}
        self._open: list[int] = []  # The stages that are being evaluated, innermost last.

    def run(self) -> Planned:
        stages, target = self._dockerfile.stages, self._options.target
        if target and target.lower() not in self._numbers:
            names = ", ".join(self._numbers) or "none with a name"
            raise InvalidRequest(f"there is no stage {target}; there are: {names}")
        self._globals["TARGETSTAGE"] = target or stages[-1].name or "default"
        given = self._options.arguments
        self._globals |= {name: given[name] for name in self._globals.keys() & given.keys()}
        for instruction in self._dockerfile.arguments:
            with at_line(instruction.start_line):
                for name, default in declarations(instruction):
                    if (value := self.argument(name, default, self._global_lexer)) is not None:
                        self._globals[name] = value
        result = self._evaluate(self._numbers[target.lower()] if target else len(stages) - 1)
        try:
            plan = Plan(stages=self._stages, config=ImageConfig(**result.config.to_json()))
        except ValidationError as invalid:
            raise InvalidRequest(describe_invalid(invalid)) from None
        return Planned(plan, self._uploads, result.sets_command, self._warnings())

    def argument(self, name: str, default: str | None, lexer: ShellLex) -> str | None:
        if name in self._options.arguments:
            return self._options.arguments[name]
        return self._globals.get(name) if default is None else lexer.process_word(default)

    def has_secret(self, name: str) -> bool:
        return name in self._options.secrets

    def source(self, name: str) -> int:
        if "$" in name:
            raise ValueError("a `from` takes no variable; name the image in a FROM of its own")
        number = int(name) if name.isdecimal() else self._numbers.get(name.lower())
        if number is None:
            stage = self._image(name).stage
            return self._stages.index(stage) if stage in self._stages else self.add_stage(stage)
        if number >= self._open[-1]:
            raise ValueError(f"the stage {name} must come before the one that uses it")
        return self._evaluate(number).position

    def add_stage(self, stage: Stage) -> int:
        if len(self._stages) == MAX_STAGES:
            raise ValueError(f"a build is limited to {MAX_STAGES} stages, images and URLs")
        self._stages.append(stage)
        return len(self._stages) - 1

    def add_upload(self, selection: Selection, line: int) -> str:
        self._uploads.setdefault(digest := selection.digest(), Upload(selection, line))
        return digest

    def _evaluate(self, number: int) -> _Result:
        if number in self._results:
            return self._results[number]
        parsed = self._dockerfile.stages[number]
        self._open.append(number)
        with at_line(line := parsed.start.start_line):
            if len(self._open) > MAX_DEPTH:
                raise ValueError(f"stages can build on each other at most {MAX_DEPTH} deep")
            base, parent = self._base_of(number)
            triggers = [parse_trigger(text, line) for text in base.config.OnBuild or ()]
        stage = StageEvaluator(self, base.config, parent.variables if parent else {})
        for instruction in (*triggers, *parsed.instructions):
            with at_line(instruction.start_line):
                stage.evaluate(instruction)
        with at_line(line):
            position = self.add_stage(base.stage.model_copy(update={"steps": stage.steps}))
        sets_command = bool(stage.commands_set or (parent and parent.sets_command))
        self._results[self._open.pop()] = _Result(
            position, stage.config, stage.variables, sets_command
        )
        return self._results[number]

    def _base_of(self, number: int) -> tuple[Base, _Result | None]:
        stages, expand = self._dockerfile.stages, self._global_lexer.process_word
        start = stages[number].start
        if (platform := expand(Flags(start).text("platform"))).lower() not in ("", *PLATFORMS):
            raise ValueError(f"the platform {platform} is not supported, only {PLATFORMS[0]}")
        if not (name := expand(start.args[0])):
            raise ValueError(f"FROM {start.args[0]} gives an empty name")
        for earlier in reversed(range(number)):
            if stages[earlier].name == name.lower():
                parent = self._evaluate(earlier)
                return Base(Stage(parent=parent.position), parent.config), parent
        return self._image(name), None

    def _image(self, name: str) -> Base:
        if name not in self._images:
            is_empty = name == "scratch"
            self._images[name] = Base(Stage(), ImageConfig()) if is_empty else self._find_base(name)
        return self._images[name]

    def _warnings(self) -> list[str]:
        instructions = [x for stage in self._dockerfile.stages for x in stage.instructions]
        words = (word for x in instructions if x.name == "ARG" for word in x.args)
        declared = {word.partition("=")[0] for word in words} | self._globals.keys()
        unused = (x for x in self._options.arguments.keys() - declared if x.lower() not in _PROXIES)
        return [f"no ARG takes --build-arg {name}" for name in sorted(unused)]
