"""What a caller asks of a diff."""

from typing import Literal, NamedTuple

Format = Literal["json", "patch", "tar"]


class Options(NamedTuple):
    """Paths are absolute and have no slash at their end, so the root is the empty one."""

    format: Format = "json"
    root: bytes = b""
    paths: tuple[bytes, ...] = ()
    excluded: tuple[bytes, ...] = ()
    mount_folders: tuple[bytes, ...] = ()  # Left out if added, unlike what is in them.

    def wants(self, path: bytes) -> bool:
        is_named = not self.paths or any(is_within(path, x) for x in self.paths)
        return is_named and is_within(path, self.root) and not self._excludes(path)

    def leads_to_wanted(self, path: bytes) -> bool:
        """Whether it, or something below it, may be wanted."""

        def meets(other: bytes) -> bool:
            return is_within(path, other) or is_within(other, path)

        is_named = not self.paths or any(map(meets, self.paths))
        return is_named and meets(self.root) and not self._excludes(path)

    def _excludes(self, path: bytes) -> bool:
        return any(is_within(path, x) for x in self.excluded)


def is_within(path: bytes, folder: bytes) -> bool:
    return path.startswith(folder) and path[len(folder) : len(folder) + 1] in (b"", b"/")
