"""Delays the packets that a node sends to the test's host. The arguments are the node's process, the host and the seconds.

Kernels without netem have no way to do that, so the packets pass through this program, between two TUN devices.
"""

import collections
import fcntl
import os
import select
import struct
import subprocess
import sys
import time

TUNSETIFF = 0x400454CA
TUN_WITHOUT_HEADER = 0x1001


def tunnel(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH", name.encode(), TUN_WITHOUT_HEADER))
    return device


node, host, delay = sys.argv[1], sys.argv[2], float(sys.argv[3])
inside, outside = tunnel("inside"), tunnel("outside")
for step in [
    "ip link set outside up",
    f"ip link set inside netns {node}",
    f"nsenter --target {node} --net ip link set inside txqueuelen 10000 up",
    f"nsenter --target {node} --net ip route add {host} dev inside",
]:
    subprocess.run(step.split(), check=True)
print("ready", flush=True)

held: collections.deque[tuple[float, bytes]] = collections.deque()
while True:
    if select.select([inside], [], [], max(0, held[0][0] - time.monotonic()) if held else None)[0]:
        held.append((time.monotonic() + delay, os.read(inside, 65536)))
    while held and held[0][0] <= time.monotonic():
        os.write(outside, held.popleft()[1])
