#!/usr/bin/env bash
# Installs rapidgzip, the peer for parallel inflate, in the user's cache folder.
set -euo pipefail
source "$(dirname "$0")/../tests/rig/layers.sh"
pinned=rapidgzip==0.16.2
venv=$RIG/rapidgzip
[ -f "$venv/pinned" ] && [ "$(cat "$venv/pinned")" = "$pinned" ] && exit

echo "Installing $pinned" >&2
python3 -m venv "$venv"
"$venv/bin/pip" install --quiet --only-binary=:all: "$pinned"
echo "$pinned" >"$venv/pinned"
