"""Evaluates the instructions of one stage into the steps of a plan."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol
from urllib.parse import unquote, urlsplit

from e2b_dockerfile_utils import DockerfileInstruction, ShellLex, parse_heredoc

from aenv.build_plan import Copy, Download, MakeDirectory, Mount, Run, Stage, Step
from aenv.client.dockerfile.context import Context, InlineFile, Selection
from aenv.client.dockerfile.metadata import apply_metadata, pairs_of
from aenv.client.dockerfile.mounts import parse_mount
from aenv.client.dockerfile.parser import Flags, body_of
from aenv.copy_rules import apply_mode, clean, escape
from aenv.image_config import DEFAULT_PATH, DEFAULT_SHELL, ImageConfig

SCRIPTS_FOLDER = "/dev/pipes"  # Where BuildKit puts a here-document that has a shebang.
MAX_TITLE_LENGTH = 400

_URL = re.compile(r"https?://")
_GIT = re.compile(r"(git|ssh)://|git@[^/]+:|https?://[^#?]*\.git([#?].*)?$")


class Build(Protocol):
    """What a stage needs of the whole build."""

    escape: str
    context: Context
    proxies: list[str]

    def argument(self, name: str, default: str | None, lexer: ShellLex) -> str | None:
        """Give the value of an ARG, if it has one."""

    def has_secret(self, name: str) -> bool: ...

    def source(self, name: str) -> int:
        """Plan the stage or image that a `from` names, and return its position."""

    def add_stage(self, stage: Stage) -> int: ...

    def add_upload(self, selection: Selection, line: int) -> str: ...


class StageEvaluator:
    def __init__(self, build: Build, config: ImageConfig, inherited: Mapping[str, str]) -> None:
        """`inherited` has the variables of the stage that this one is built on."""
        env = config.env if "PATH" in config.env else config.env | {"PATH": DEFAULT_PATH}
        self.config = config.replace(Env=_assignments(env), OnBuild=None)
        self.variables = {**inherited, **env}  # Those of ARG too.
        self.steps: list[Step] = []
        self.commands_set: set[str] = set()  # Of CMD and ENTRYPOINT.
        self._build = build
        self._lexer = ShellLex(build.escape, env=self.variables, skip_unset_env=False)
        self._expand = self._lexer.process_word

    def evaluate(self, instruction: DockerfileInstruction) -> None:
        match instruction.name:
            case "ARG":
                for name, default in declarations(instruction):
                    if (value := self._build.argument(name, default, self._lexer)) is not None:
                        self.variables[name] = value
            case "ENV":
                self.variables.update(pairs := pairs_of(instruction, self._lexer))
                self.config = self.config.replace(Env=_assignments(self.config.env | pairs))
            case "WORKDIR":
                word = self._expand(instruction.args[0])
                path = clean(posixpath.join(self._workdir, word))
                self.config = self.config.replace(WorkingDir=word if word.startswith("/") else path)
                if path != "/":
                    owner = self.config.User or ""
                    self.steps.append(MakeDirectory(**_origin(instruction), path=path, owner=owner))
            case "RUN":
                self._run(instruction)
            case "COPY" | "ADD":
                self._copy(instruction)
            case name:
                self.config = apply_metadata(self.config, instruction, self._lexer)
                self.commands_set |= {name} & {"CMD", "ENTRYPOINT"}
                if name == "ENTRYPOINT" and "CMD" not in self.commands_set:
                    self.config = self.config.replace(Cmd=None)

    @property
    def _workdir(self) -> str:
        return clean(self.config.WorkingDir or "/")

    def _run(self, instruction: DockerfileInstruction) -> None:
        flags, line = Flags(instruction), instruction.start_line
        for name, allowed in ("network", ("default", "host", "none")), ("security", ("sandbox",)):
            if flags.text(name) not in ("", *allowed):
                raise ValueError(f"RUN --{name}={flags.text(name)} is not supported")
        mounts = [mount for text in flags.all("mount") if (mount := self._mount(text, line))]
        argv, documents = instruction.args, instruction.heredocs
        if not instruction.json:
            script = argv[0] + "".join(f"\n{each.content}{each.name}" for each in documents)
            is_whole_script = len(documents) == 1 and parse_heredoc(argv[0].strip())
            if is_whole_script and (script := body_of(documents[0])).startswith("#!"):
                file = {documents[0].name: InlineFile(script.encode(), 0o755)}
                upload = self._build.add_upload(Selection({**file}), line)
                mounts.append(Mount(type="bind", target=SCRIPTS_FOLDER, source=upload))
                script = f"{SCRIPTS_FOLDER}/{documents[0].name}"
            argv = [*(self.config.Shell or DEFAULT_SHELL), script]
        run = Run(
            **_origin(instruction),
            argv=argv,
            env=_assignments(self.variables),
            proxies=self._build.proxies,
            user=self.config.User or "",
            workdir=self._workdir,
            mounts=mounts,
            offline=flags.text("network") == "none",
        )
        self.steps.append(run)

    def _mount(self, text: str, line: int) -> Mount | None:
        fields, origin, is_required = parse_mount(text, self._expand, self._workdir)
        if origin:
            fields["source"] = self._build.source(origin)
        elif fields["type"] == "bind":
            selection = self._build.context.gather([escape(fields["path"])])
            fields["source"] = self._build.add_upload(selection, line)
        elif fields["type"] == "secret" and not self._build.has_secret(fields["id"]):
            if is_required:
                raise ValueError(f"the secret {fields['id']} is required; give it with --secret")
            return None
        return Mount(**fields)

    def _copy(self, instruction: DockerfileInstruction) -> None:
        flags, line, is_add = Flags(instruction), instruction.start_line, instruction.name == "ADD"
        *words, last = instruction.args
        if not words:
            raise ValueError(f"{instruction.name} needs a source and a destination")
        apply_mode(mode := self._expand(flags.text("chmod")), 0)
        common: dict[str, Any] = {
            **_origin(instruction),
            "destination": self._destination(self._expand(last)),
            "owner": self._expand(flags.text("chown")),
            "mode": mode,
            "exclude": flags.all("exclude"),
            "link": flags.switch("link") and not mode,  # As in BuildKit.
        }
        paths = [self._expand(w) for w in words if not (instruction.heredocs and parse_heredoc(w))]
        checksum = self._expand(flags.text("checksum"))
        if checksum and not (len(words) == len(paths) == 1 and _URL.match(paths[0])):
            raise ValueError("--checksum needs one source, which is a URL")

        for group in _grouped(paths):
            if _GIT.match(group[0]):
                raise ValueError(f"{instruction.name} of a Git repository is not supported")
            if _URL.match(group[0]):
                if not is_add:
                    raise ValueError("COPY takes no URL; use ADD")
                stage, name = self._download(instruction, group[0], checksum)
                unpack = flags.switch("unpack")
                self.steps.append(Copy(**common, source=stage, paths=[escape(name)], unpack=unpack))
                continue
            parents, source = flags.switch("parents"), self._source(group, flags, line)
            unpack = flags.switch("unpack", default=is_add)
            self.steps.append(
                Copy(**common, source=source, paths=group, parents=parents, unpack=unpack)
            )
        if files := self._inline_files(instruction):
            upload = self._build.add_upload(Selection({**files}), line)
            self.steps.append(Copy(**common, source=upload, paths=list(map(escape, files))))

    def _destination(self, path: str) -> str:
        """Make it absolute. A final slash says that it is a folder."""
        is_folder = path in ("", ".") or path.endswith(("/", "/."))
        absolute = clean(posixpath.join(self._workdir, path))
        return posixpath.join(absolute, "") if is_folder else absolute

    def _source(self, paths: Sequence[str], flags: Flags, line: int) -> int | str:
        if origin := flags.text("from"):
            return self._build.source(origin)
        context, parents = self._build.context, flags.switch("parents")
        selection = context.gather(paths, flags.all("exclude"), parents=parents)
        return self._build.add_upload(selection, line)

    def _download(
        self, instruction: DockerfileInstruction, url: str, checksum: str
    ) -> tuple[int, str]:
        """Plan a stage that holds only the file. Returns its position and the file's name."""
        name = posixpath.basename(clean(unquote(urlsplit(url).path))) or "__unnamed__"
        fields: dict[str, Any] = {"url": url, "checksum": checksum, "proxies": self._build.proxies}
        download = Download(**_origin(instruction), path=f"/{name}", **fields)
        return self._build.add_stage(Stage(steps=[download])), name

    def _inline_files(self, instruction: DockerfileInstruction) -> dict[str, InlineFile]:
        lexer = ShellLex("\\", skip_process_quotes=True, env=self.variables, skip_unset_env=False)
        files = {}
        for document in instruction.heredocs:
            text = lexer.process_word(body_of(document)) if document.expand else body_of(document)
            files[document.name] = InlineFile(text.encode(errors="surrogateescape"), 0o644)
        return files


def declarations(instruction: DockerfileInstruction) -> list[tuple[str, str | None]]:
    """List the names that an ARG declares, each with its default if it has one."""
    parts = [word.partition("=") for word in instruction.args]
    if not all(name for name, _, _ in parts):
        raise ValueError("ARG needs a name before each =")
    return [(name, default if equals else None) for name, equals, default in parts]


def _grouped(paths: Sequence[str]) -> list[list[str]]:
    """Put local paths that follow each other into one group, and each URL into its own."""
    groups: list[list[str]] = []
    for path in paths:
        if groups and not any(
            kind.match(x) for x in (path, groups[-1][0]) for kind in (_URL, _GIT)
        ):
            groups[-1].append(path)
        else:
            groups.append([path])
    return groups


def _origin(instruction: DockerfileInstruction) -> dict[str, Any]:
    """Give a step's line and title. That shows no variable's value, which may be secret."""
    words = instruction.original.split()[1:]
    title = " ".join([instruction.name, *words])[:MAX_TITLE_LENGTH]
    return {"line": instruction.start_line, "title": title}


def _assignments(variables: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in variables.items()]
