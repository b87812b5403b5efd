#!/usr/bin/env bash
# Makes the two large layers of the PyTorch image, once: about 3 GB, kept in the user's cache folder.
set -euo pipefail
source "$(dirname "$0")/../tests/rig/layers.sh"
has_layer nvidia && has_layer torch && exit

echo "Making the PyTorch layers (about ten minutes, and 9 GB of disk)" >&2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
install_wheels "$scratch" torch==2.5.1 numpy==2.2.6
nvidia=usr/local/lib/python3.11/dist-packages/nvidia
pack_layer nvidia "$scratch" "$nvidia"
pack_layer torch "$scratch" --anchored --exclude="$nvidia" usr
