"""Prints one line for each file of a container's image: all its metadata, and a hash of its content."""

import hashlib
import os
import stat

MADE_BY_THE_RUNTIME = {b"/dev", b"/proc", b"/run", b"/sys"}


def describe(path: bytes) -> None:
    status = os.lstat(path)
    facts: list[object] = [path, oct(status.st_mode), status.st_uid, status.st_gid, status.st_rdev]
    facts.append(status.st_mtime_ns)
    xattrs = sorted(os.listxattr(path, follow_symlinks=False))
    facts.append([(name, os.getxattr(path, name, follow_symlinks=False)) for name in xattrs])
    if stat.S_ISREG(status.st_mode):
        with open(path, "rb") as file:
            facts += [status.st_size, status.st_nlink, hashlib.file_digest(file, "sha256").hexdigest()]
    elif stat.S_ISLNK(status.st_mode):
        facts.append(os.readlink(path))
    print(*facts)
    if stat.S_ISDIR(status.st_mode):
        describe_children(path)


def describe_children(folder: bytes) -> None:
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        if path not in MADE_BY_THE_RUNTIME:
            describe(path)


describe_children(b"/")
