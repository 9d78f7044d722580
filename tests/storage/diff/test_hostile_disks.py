"""What root can do by writing to the disk itself gives the right answer, or an error."""

import struct

import pytest

from aenv.storage.ext4 import UnreadableDisk
from aenv.storage.ext4.content import Content
from aenv.storage.layers.runs import BLOCK_SIZE
from tests.support.ext4_images import Image, summary

TREE = """
    mkdir -p dir/sub many
    echo first > dir/one; echo other > dir/two; ln dir/one link
    ln -s dir/one short; ln -s $(printf %0100d 0) long
    (cd many; touch $(seq -f name-%04g 600))
    for n in 0 2 4 6 8 10; do echo $n | dd of=pieces bs=4k seek=$n conv=notrunc; done
    python3 -c 'import os; os.setxattr("pieces", "user.a", b"value" * 99)'
"""
ONE = {b"/dir/one": ["content"], b"/link": ["content"]}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """It has no checksums, so bytes can be forged as by someone who also corrects those."""
    return Image.make(tmp_path_factory.mktemp("plain"), "^metadata_csum").run(TREE)


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    return Image.make(tmp_path_factory.mktemp("checked")).run(TREE)


@pytest.fixture
def new(old, tmp_path):
    return old.copy(tmp_path)


def inode_of(image, path):
    return image.open().inode(int(image.debugfs(f"imap {path}").split("Inode ")[1].split()[0]))


def tree_block(image):
    (block,) = Content(image.open(), inode_of(image, "/pieces")).map_blocks
    return block


def test_data_that_changed_under_its_inode_shows_under_every_name(old, new):
    new.replace(new.block_of("/dir/one"), b"first", b"FIRST")
    assert summary(old, new) == ONE


def test_bytes_past_the_end_of_a_file_are_no_change(old, new):
    new.write(new.block_of("/dir/one"), 100, b"slack")
    assert summary(old, new) == {}


def test_targets_attributes_and_extents_that_changed_under_their_inodes(old, new):
    new.write(new.block_of("/long"), 0, b"1")
    new.replace(inode_of(new, "/pieces").xattr_block, b"value", b"VALUE")
    new.write(tree_block(new), 12 + 4, struct.pack("<H", 32768 + 1))  # Unwritten, so zeros.
    assert summary(old, new) == {b"/long": ["target"], b"/pieces": ["content", "xattrs"]}


def test_link_counts_and_bitmaps_are_not_believed(old, new):
    old = new.copy()
    old.debugfs("sif /dir/one links_count 1", "freei /dir/one", f"freeb {old.block_of('/link')}")
    new = old.copy()
    new.replace(new.block_of("/dir/one"), b"first", b"FIRST")
    assert summary(old, new) == ONE


def test_a_block_that_two_files_share(new):
    (old := new).debugfs(f"sif /dir/two block[5] {old.block_of('/dir/one')}")
    new = old.copy()
    new.replace(new.block_of("/dir/one"), b"first", b"FIRST")
    assert summary(old, new) == {**ONE, b"/dir/two": ["content"]}


def test_a_name_that_leads_to_another_untouched_inode(old, new):
    one, two = (struct.pack("<I", inode_of(new, f"/dir/{x}").number) for x in ("one", "two"))
    new.replace(new.block_of("/dir"), one, two)
    assert summary(old, new) == {b"/dir/one": ["content"]}


def test_an_inode_table_that_moved(old, new):
    fs = new.open()
    elsewhere = fs.block_count - fs.inode_table_blocks
    new.write(elsewhere, 0, fs.blocks(fs.inode_tables[0], fs.inode_table_blocks))
    new.write(1, 8, struct.pack("<I", elsewhere))
    assert summary(old, new) == {}
    new.debugfs("sif /dir/two mode 0100777")
    assert summary(old, new) == {b"/dir/two": ["mode"]}


def in_directory(old_bytes, new_bytes, path="/dir", number=0):
    return lambda image: image.replace(image.block_of(path, number), old_bytes, new_bytes)


def in_index(offset, content):
    return lambda image: image.write(image.block_of("/many"), offset, content)


def in_tree(offset, content):
    return lambda image: image.write(tree_block(image), offset, content)


def by_debugfs(*commands):
    return lambda image: image.debugfs(*commands)


def rename_a_leaf(image):
    """All its names, since under a random seed any one may hash to the same leaf again."""
    block = image.block_of("/many", 1)
    image.write(block, 0, image.read(block * BLOCK_SIZE, BLOCK_SIZE).replace(b"name-", b"NAME-"))


def loop_the_extent_tree(image):
    block = tree_block(image)
    image.debugfs("sif /pieces block[1] 0x20004")
    image.write(block, 2, struct.pack("<HHH4xIIH2x", 1, 340, 1, 0, block, 0))


DAMAGE = {
    "cycle": (by_debugfs("ln /dir /dir/sub/up"), "more than one name"),
    "duplicate name": (in_directory(b"two", b"one"), "has a name twice"),
    "slash": (in_directory(b"two", b"t/o"), "invalid name"),
    "NUL": (in_directory(b"two", b"t\0o"), "invalid name"),
    "second dot-dot": (in_directory(b"\3\1two", b"\2\1.."), "invalid name"),
    "entry's length": (in_directory(b"\x0c\0\1\2.", b"\0\0"), "invalid entry"),
    "entry's type": (in_directory(b"\2sub", b"\1"), "not of the type"),
    "name in the wrong leaf": (rename_a_leaf, "hides a name"),
    "index's hash": (in_index(40, struct.pack("<I", 2)), "hides a name"),
    "leaf left out": (in_index(34, b"\1\0"), "blocks that its index lacks"),
    "leaf twice": (in_index(44, b"\1\0\0\0"), "invalid index"),
    "hash seed": (by_debugfs("ssv hash_seed random"), "hides a name"),
    "directory's size": (by_debugfs("sif /dir size 0x10000000"), "with a hole"),
    "deleted inode": (by_debugfs("sif /dir/two links_count 0"), "is deleted"),
    "reserved inode": (by_debugfs("ln <7> /dir/resize"), "which no file can have"),
    "extent loop": (loop_the_extent_tree, "loop in its map"),
    "overlapping extents": (in_tree(24, bytes(4)), "out of order"),
    "extent the kernel would miss": (by_debugfs("sif /pieces block[3] 1"), "out of order"),
    "extent outside": (by_debugfs("sif /dir/two block[5] 99999"), "outside the file system"),
    "link's size": (by_debugfs("sif /short size 70"), "invalid size"),
    "link with NUL": (by_debugfs("sif /short size 20"), "invalid target"),
    "inline data": (by_debugfs("sif /dir/two flags 0x10000000"), "inline_data"),
    "casefolded directory": (by_debugfs("sif /dir flags 0x40080000"), "casefold"),
    "journal": (by_debugfs("feature needs_recovery"), "needs_recovery"),
    "encryption": (by_debugfs("feature encrypt"), "encrypt"),
    "bigalloc": (by_debugfs("feature bigalloc"), "bigalloc"),
    "larger than its disk": (by_debugfs("ssv blocks_count 9000"), "unsupported size"),
    "wiped": (lambda image: image.write(0, 0, bytes(BLOCK_SIZE)), "no ext4 file system"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_an_error(old, new, name):
    damage, words = DAMAGE[name]
    damage(new)
    with pytest.raises(UnreadableDisk, match=words):
        summary(old, new)


@pytest.mark.parametrize(
    "find",
    [
        lambda image: (0, 1024 + 0x78),
        lambda image: (1, 12),
        lambda image: (image.open().inode_tables[0], 256 + 8),
        lambda image: (image.block_of("/dir"), 2000),
        lambda image: (image.block_of("/many"), BLOCK_SIZE - 8),
        lambda image: (tree_block(image), 2000),
        lambda image: (inode_of(image, "/pieces").xattr_block, 2000),
    ],
    ids=["superblock", "descriptor", "inode", "entries", "index", "extents", "attributes"],
)
def test_a_wrong_checksum_is_an_error(checked, tmp_path, find):
    """The kernel would refuse the file, which is a change though no byte of the file has one."""
    block, offset = find(new := checked.copy(tmp_path))
    new.write(block, offset, bytes([new.read(block * BLOCK_SIZE + offset, 1)[0] ^ 1]))
    with pytest.raises(UnreadableDisk, match="checksum"):
        summary(checked, new)
