"""Reads the files under /data for ever, in turn by read, O_DIRECT and mmap, and prints how long each took."""

import hashlib
import itertools
import mmap
import os
import random
import sys
import time


def by_read(file, size):
    return os.read(file, size)


def directly(file, size):
    with mmap.mmap(-1, size) as aligned:
        return aligned[: os.readv(file, [aligned])]


def by_mapping(file, size):
    with mmap.mmap(file, size, prot=mmap.PROT_READ) as mapped:
        return mapped[:]


names = sorted(os.listdir("/data"))
random.shuffle(names)
for name, way in zip(itertools.cycle(names), itertools.cycle([by_read, directly, by_mapping])):
    began = time.monotonic()
    file = os.open(f"/data/{name}", os.O_RDONLY | (os.O_DIRECT if way is directly else 0))
    content = way(file, os.fstat(file).st_size)
    # The next reading of the file must not come from the page cache.
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(file)
    assert hashlib.sha256(content).hexdigest() == name, f"{name} has wrong bytes"
    os.write(1, f"{time.monotonic() - began:.3f}\n".encode())
    time.sleep(float(sys.argv[1]))
