"""Checks the files under /data in a random order: slowly, not while /wait exists, and at once after /hurry."""

import hashlib
import pathlib
import random
import time

files = sorted(pathlib.Path("/data").iterdir())
random.Random(1).shuffle(files)
for file in files:
    try:
        content = file.read_bytes()
    except OSError:
        print("error", flush=True)
        content = file.read_bytes()
    assert hashlib.sha256(content).hexdigest() == file.name
    print("read", flush=True)
    while pathlib.Path("/wait").exists():
        time.sleep(0.1)
    time.sleep(0 if pathlib.Path("/hurry").exists() else 0.2)
print("done", flush=True)
