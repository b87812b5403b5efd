#!/usr/bin/env bash
# Runs every fuzz target at once, for ten minutes or the seconds given. It needs tests/rig/install.sh to have run.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/rig/layers.sh
[ -x "$RIG/bin/cargo-fuzz" ] || cargo install --debug --locked --root "$RIG" cargo-fuzz
export RUST_BACKTRACE=0 PATH=$RIG/bin:$PATH REFERENCE=$RIG/bin/reference

corpus=$RIG/corpus
mkdir -p "$corpus"/{path,tar,gzip,ztoc,record,event}
digest=sha256:$(sha256sum <LICENSE | cut -c1-64)
printf %s "/v2/docker.io/a/b/blobs/$digest" >"$corpus/path/blob"
printf %s /v2/host:5000/a/manifests/v1 >"$corpus/path/tag"
printf %s "ghcr.io/a/b:v1@$digest" >"$corpus/path/name"
for format in v7 ustar gnu pax; do
    tar --create --blocking-factor=1 --format=$format clippy.toml tests/fuzz/src >"$corpus/tar/$format"
done
tar --create --blocking-factor=1 --transform "s/^/$digest$digest/" clippy.toml >"$corpus/tar/long"
python3 - "$corpus/gzip" <<'PYTHON'
import subprocess, sys, zlib
archive = subprocess.check_output(["tar", "--create", "LICENSE", "docs/api.md"])
for level in (0, 1, 9):
    encoder = zlib.compressobj(level, wbits=31, memLevel=2)
    open(f"{sys.argv[1]}/{level}", "wb").write(encoder.compress(archive) + encoder.flush())
PYTHON
# The target makes a zTOC of a layer, and damages it with the bytes that follow the marker.
for layer in "$corpus"/tar/{gnu,pax,long} "$corpus/gzip/9" tests/fixtures/layer.tar.gz; do
    { cat "$layer" && printf 'EDITS%08d' 0; } >"$corpus/ztoc/${layer##*/}"
done
find tests/fixtures -type f -size -4k | while read -r file; do
    cp "$file" "$corpus/record/${file##*/}"
    tail -n +2 "$file" | grep -a -o '{"[cs].*' >"$corpus/record/${file##*/}.json" || true
    printf %s "${file##*/records/}" >"$corpus/record/${file##*/}.name"
done
printf %s '{"source":"aws.ecr","account":"123456789012","region":"us-east-1","detail":
{"action-type":"PUSH","result":"SUCCESS","repository-name":"a/b","image-tag":"v1"}}' >"$corpus/event/push"

# Without a sanitizer, which would need a nightly compiler. Overflow checks and assertions are on.
fuzz() { cargo fuzz "$1" --fuzz-dir tests/fuzz --sanitizer none --codegen-units 16 "${@:2}"; }
fuzz build
pids=()
for target in $(cargo fuzz list --fuzz-dir tests/fuzz); do
    fuzz run "$target" "$corpus/$target" -- -max_total_time="${1:-600}" 2>&1 | tail -n 20 | sed "s/^/$target: /" &
    pids+=($!)
done
failed=0
for pid in "${pids[@]}"; do wait "$pid" || failed=1; done
exit $failed
