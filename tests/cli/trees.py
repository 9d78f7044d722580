"""A tree of files to copy, and a way to compare the copy."""

import os
import stat


def described(root):
    def describe(path):
        found = path.lstat()
        if path.is_symlink():
            return os.readlink(path)  # noqa: PTH115, since a Path would normalize it.
        content = path.is_file() and (path.read_bytes(), int(found.st_mtime), found.st_nlink)
        return stat.filemode(found.st_mode), content

    return {str(path.relative_to(root)): describe(path) for path in [root, *root.rglob("*")]}


def awkward_tree(tree):
    deep = tree / ("d" * 120) / "read-only"
    deep.mkdir(parents=True)
    (tree / "empty").mkdir(mode=0o700)
    (tree / "large").write_bytes(os.urandom(1_200_001))
    for name in ["-rf", "a b\n$c", "é", os.fsdecode(b"\xff"), ".hidden", deep / "file"]:
        (tree / name).write_bytes(os.fsencode(name))
    for name, mode in {"-rf": 0o777, "é": 0o400, "large": 0o751, deep: 0o555}.items():
        (tree / name).chmod(mode)
    os.utime(tree / "large", (1e9, 1e9))
    (tree / "hard").hardlink_to(deep / "file")
    for name, target in {"out": "/etc/passwd", "up": "../" + "x" * 200, "in": "large"}.items():
        (tree / name).symlink_to(target)
    return tree
