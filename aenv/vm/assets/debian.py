"""Get files out of Debian's packages without installing them or touching the host's apt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from aenv.errors import HostError
from aenv.vm.assets.shell import Shell

SUITE = "bookworm"
BACKPORTS, SECURITY = f"{SUITE}-backports", f"{SUITE}-security"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

# The host's apt settings that say how to reach a mirror: proxies, certificates, retries.
TRANSPORT_SETTINGS = (
    "Acquire::http",
    "Acquire::https",
    "Acquire::Check-Date",
    "Acquire::Check-Valid-Until",
    "Acquire::Retries",
)


@dataclass(frozen=True)
class Source:
    uri: str
    suite: str

    def __str__(self) -> str:
        return f"deb [signed-by={KEYRING}] {self.uri} {self.suite} main"


class Mirror:
    """Debian 12's archive, as this host reaches it."""

    def __init__(self, shell: Shell, scratch: Path) -> None:
        self._shell = shell
        self._scratch = scratch

    @cached_property
    def sources(self) -> list[Source]:
        """The host's own mirrors if it has them for this suite, else the public ones."""
        lines = self._shell.run(
            *("apt-get", "indextargets", "--format", "$(REPO_URI) $(CODENAME)"),
            *("Identifier: Packages", "Origin: Debian", "Component: main"),
        )
        uris = {suite: uri for uri, _, suite in (line.partition(" ") for line in lines)}
        if SUITE not in uris:
            return self.public_sources
        suites = (SUITE, f"{SUITE}-updates", SECURITY)
        own = [Source(uris[suite], suite) for suite in suites if suite in uris]
        if SECURITY in uris:
            return own
        # The guests' kernel is only there.
        return own + [source for source in self.public_sources if source.suite == SECURITY]

    @cached_property
    def public_sources(self) -> list[Source]:
        """The mirrors that mmdebstrap would choose. Finding them downloads nothing."""
        lines = self._shell.run(
            *("mmdebstrap", "--quiet", "--variant=extract", "--skip=update"),
            *('--setup-hook=cat "$1/etc/apt/sources.list"', SUITE, "/dev/null"),
        )
        return [Source(*line.split()[-3:-1]) for line in lines if line.startswith("deb ")]

    def transport_settings(self) -> str:
        return "\n".join(self._shell.run("apt-config", "dump", "--no-empty", *TRANSPORT_SETTINGS))

    def stable(self) -> "Index":
        return Index(self._shell, self._scratch / SUITE, self.sources)

    def suite(self, name: str) -> "Index":
        """Open another suite of the same archive."""
        return Index(self._shell, self._scratch / name, [replace(self.sources[0], suite=name)])


class Index:
    """Fresh package lists of some sources, with an apt state of their own in `folder`."""

    def __init__(self, shell: Shell, folder: Path, sources: Sequence[Source]) -> None:
        self._shell = shell
        self._folder = folder
        (folder / "lists" / "partial").mkdir(parents=True)
        (folder / "sources.list").write_text("".join(f"{source}\n" for source in sources))
        (folder / "apt.conf").write_text(f"""
            Dir::Etc::SourceList "{folder}/sources.list";
            Dir::Etc::SourceParts "/dev/null";
            Dir::Etc::Preferences "/dev/null";
            Dir::Etc::PreferencesParts "/dev/null";
            Dir::State::Lists "{folder}/lists";
            Dir::State::Status "/dev/null";
            Dir::Cache "{folder}";
            Dir::Cache::pkgcache "pkgcache.bin";
            APT::Default-Release "";
            APT::Sandbox::User "root";
            Acquire::Languages "none";
            #clear APT::Update;
            #clear Acquire::IndexTargets::deb::DEP-11;
            #clear Acquire::IndexTargets::deb::DEP-11-icons;
            #clear Acquire::IndexTargets::deb::DEP-11-icons-small;
            #clear Acquire::IndexTargets::deb::Contents-deb;
        """)
        self._apt("apt-get", "update", "--error-on=any")

    def dependency_of(self, metapackage: str) -> str:
        for line in self._apt("apt-cache", "depends", metapackage):
            relation, _, package = line.strip().partition(": ")
            if relation == "Depends":
                return package
        raise HostError(f"the mirror's {metapackage} names no package: try `aenv setup` later")

    def unpack(self, packages: Sequence[str], tree: Path) -> None:
        """Unpack these packages into `tree`, without their dependencies or scripts."""
        self._apt("apt-get", "download", *packages)
        for archive in self._folder.glob("*.deb"):
            self._shell.run("dpkg-deb", "--extract", archive, tree)
            archive.unlink()

    def _apt(self, program: str, *arguments: str) -> list[str]:
        return self._shell.run(program, "-c", "apt.conf", *arguments, cwd=self._folder)
