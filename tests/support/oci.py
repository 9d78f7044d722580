"""Describes an image in an OCI layout, as skopeo and umoci read it."""

import hashlib
import json
import os
import shutil
import stat
import subprocess
from collections import defaultdict


def read_config(layout):
    printed = subprocess.check_output(["skopeo", "inspect", "--config", "--raw", f"oci:{layout}"])
    return json.loads(printed).get("config") or {}


def read_files(layout, tag="latest"):
    """Map each path to its kind, mode, owner, content and other names."""
    root = layout.with_suffix(".files")
    subprocess.check_call(
        ["umoci", "--log=error", "raw", "unpack", f"--image={layout}:{tag}", root]
    )
    files, names = {}, defaultdict(list)
    for folder, folders, others in os.walk(root):
        for path in (root.joinpath(folder, name) for name in folders + others):
            name = f"/{path.relative_to(root)}"
            files[name] = _describe(path)
            names[path.lstat().st_ino].append(name)
    for linked in names.values():
        for name in linked if len(linked) > 1 else ():
            files[name] += f" = {' '.join(sorted(linked))}"
    shutil.rmtree(root)
    return files


def _describe(path):
    status, content = path.lstat(), ""
    if stat.S_ISLNK(status.st_mode):
        content = f"-> {path.readlink()}"
    elif stat.S_ISREG(status.st_mode):
        data = path.read_bytes()
        content = repr(data)[1:] if len(data) <= 2000 else hashlib.sha256(data).hexdigest()
    elif status.st_rdev:
        content = f"{os.major(status.st_rdev)},{os.minor(status.st_rdev)}"
    for name in sorted(os.listxattr(path, follow_symlinks=False)):
        content += f" {name}={os.getxattr(path, name, follow_symlinks=False)}"
    return f"{stat.filemode(status.st_mode)} {status.st_uid}:{status.st_gid} {content}".strip()
