#!/usr/bin/env bash
# Builds the eStargz snapshotter and its converter, the peer for learned starts, in the user's cache folder.
set -euo pipefail
source "$(dirname "$0")/../tests/rig/layers.sh"
CGO_ENABLED=0 go -C "$(dirname "$0")/../tests/rig/stargz" build -o "$RIG/bin/" ./...
