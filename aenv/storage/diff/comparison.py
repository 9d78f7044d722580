"""Compares two file systems, and reads of them only what the changed blocks may have changed."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from aenv.storage.diff.index import Index
from aenv.storage.ext4.content import CHUNK_BLOCKS, Content
from aenv.storage.ext4.directory import Directory, Entry, Leaf
from aenv.storage.ext4.filesystem import FileSystem
from aenv.storage.ext4.inode import Inode
from aenv.storage.layers.runs import BLOCK_SIZE, Run, RunSet, in_parts

Entries = dict[bytes, Entry]


class Comparison:
    """One walk down two trees. `index` is the old one's, and only `changed` blocks may differ."""

    def __init__(self, old: FileSystem, new: FileSystem, changed: RunSet, index: Index) -> None:
        self.old = old
        self.new = new
        self._changed = changed
        # Otherwise equal bytes need not mean the same, and everything is compared.
        self._is_related = (
            old.format == new.format
            and old.inode_tables == new.inode_tables[: len(old.inode_tables)]
            and old.block_count <= new.block_count
        )
        # The old inodes that may have changed or have such a one below them, and for each
        # directory the leaves that name those.
        self._suspects: set[int] = set()
        self._leaves: dict[int, set[int]] = defaultdict(set)
        self._entered: set[tuple[bool, int]] = set()
        self._equal_content: dict[tuple[int, int], bool] = {}
        if self._is_related:
            self._suspect([*self._changed_inodes(), *index.owners(changed)], index)

    def is_untouched(self, old: Entry | None, new: Entry | None) -> bool:
        """Whether two entries, and all below them, are known to be equal without reading them."""
        if not (old and new and self._is_related):
            return False
        return (old.inode, old.type) == (new.inode, new.type) and old.inode not in self._suspects

    def entries(self, old: Inode | None, new: Inode | None) -> tuple[Entries, Entries]:
        """Read what two directories hold, but for entries that both have and that are untouched."""
        before, after = self._enter(old, is_new=False), self._enter(new, is_new=True)
        equal, wanted = set[Leaf](), set[Leaf]()
        if old and new and before and after and self._is_same_inode(old, new):
            equal = self._equal_leaves(before, after)
            wanted = {leaf for leaf in equal if leaf.number in self._leaves[old.number]}

        def read(directory: Directory | None) -> Entries:
            if directory is None:
                return {}
            return directory.read([x for x in directory.leaves if x not in equal], wanted)

        return read(before), read(after)

    def has_equal_content(self, old: Inode, new: Inode) -> bool:
        """Compare two regular files, once however many names they have."""
        if (key := (old.number, new.number)) not in self._equal_content:
            self._equal_content[key] = old.size == new.size and self._compare_blocks(old, new)
        return self._equal_content[key]

    def _compare_blocks(self, old: Inode, new: Inode) -> bool:
        before, after = Content(self.old, old), Content(self.new, new)
        for start, end in pairwise(sorted(before.edges() | after.edges())):
            if (physical := before.locate(start)) != after.locate(start):
                runs = [(start, end)]
            elif physical is None:
                continue
            else:
                shift = physical - start
                changed = self._changed_within(physical, end + shift)
                runs = [(low - shift, high - shift) for low, high in changed]
            for run in runs:
                if any(a != b for a, b in zip(before.read(*run), after.read(*run), strict=True)):
                    return False
        return True

    def _is_same_inode(self, old: Inode, new: Inode) -> bool:
        return self._is_related and (old.number, old.generation) == (new.number, new.generation)

    def _enter(self, inode: Inode | None, *, is_new: bool) -> Directory | None:
        if inode is None or not inode.is_directory:
            return None
        if (key := (is_new, inode.number)) in self._entered:
            raise inode.error("is a directory with more than one name")
        self._entered.add(key)
        return Directory(self.new if is_new else self.old, inode)

    def _equal_leaves(self, old: Directory, new: Directory) -> set[Leaf]:
        """Find the leaves that can be passed over, since no other leaf can have their names."""
        before, after = set(old.leaves), set(new.leaves)
        is_unchanged = self._changed.count_missing
        equal = {x for x in before & after if is_unchanged(x.physical, x.physical + 1)}
        return set() if any(x.shares_hashes for x in (before | after) - equal) else equal

    def _changed_within(self, start: int, end: int) -> list[Run]:
        return [(low, high) for low, high, is_in in self._changed.split(start, end) if is_in]

    def _changed_inodes(self) -> Iterator[int]:
        """Yield the inodes that the old disk uses, and whose own bytes differ."""
        per_group, size = self.old.format.inodes_per_group, self.old.format.inode_size
        for group, table in enumerate(self.old.inode_tables):
            changed = self._changed_within(table, table + self.old.inode_table_blocks)
            for part in in_parts(changed, CHUNK_BLOCKS):
                for start, end in part:
                    before, after = (x.blocks(start, end - start) for x in (self.old, self.new))
                    first = 1 + group * per_group + (start - table) * BLOCK_SIZE // size
                    for number, at in enumerate(range(0, len(before), size), first):
                        has_mode = before[at + 1]
                        if has_mode and before[at : at + size] != after[at : at + size]:
                            yield number

    def _suspect(self, inodes: list[int], index: Index) -> None:
        while inodes:
            if (inode := inodes.pop()) not in self._suspects:
                self._suspects.add(inode)
                for directory, leaf in index.places(inode):
                    self._leaves[directory].add(leaf)
                    inodes.append(directory)
