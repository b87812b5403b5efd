"""Reads the files under /data one by one until /stop exists, and prints how long each read took."""

import hashlib
import pathlib
import random
import time

files = sorted(pathlib.Path("/data").iterdir())
random.Random(1).shuffle(files)
for file in files:
    if pathlib.Path("/stop").exists():
        break
    began = time.monotonic()
    content = file.read_bytes()
    print(f"{time.monotonic() - began:.3f}", flush=True)
    assert hashlib.sha256(content).hexdigest() == file.name
    time.sleep(0.25)
print("stopped" if pathlib.Path("/stop").exists() else "ran out of files", flush=True)
time.sleep(3600)
