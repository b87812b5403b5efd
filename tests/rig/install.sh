#!/usr/bin/env bash
# Installs the real programs that judge the proxy, and makes the layers of the test image.
# All that it builds is kept in the user's cache folder; a second run takes a moment.
set -euo pipefail
cd "$(dirname "$0")"
source ./layers.sh

packages=(buildah build-essential chromium curl debootstrap docker-registry fuse3 iproute2 jq libfaketime nginx-light
    openssl pigz rpm runc shellcheck skopeo systemd zlib1g-dev zstd)
python3 -c 'import ensurepip, pip' 2>/dev/null || packages+=(python3-pip python3-venv)
missing=()
for package in "${packages[@]}"; do
    [ "$(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
done
if [ ${#missing[@]} -gt 0 ]; then
    echo "Installing ${missing[*]}"
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
fi

command -v go >/dev/null || {
    echo "Go 1.26 or later is needed on PATH, to build containerd and the SOCI snapshotter." >&2
    exit 1
}

# build_module FOLDER [go build arguments]: builds again only when the folder has changed.
build_module() {
    local module=$1 stamp=$RIG/bin/.$1.stamp sources
    shift
    sources=$(find "$module" -type f -print0 | sort -z | xargs -0 sha256sum)
    [ -f "$stamp" ] && [ "$(cat "$stamp")" = "$sources" ] && return
    echo "Building $module (some minutes, the first time)"
    go -C "$module" build -o "$RIG/bin/" "$@"
    echo "$sources" >"$stamp"
}
mkdir -p "$RIG/bin"
CGO_ENABLED=0 build_module containerd -tags no_btrfs tool
# Go's cache makes this quick after the first time.
CGO_ENABLED=0 go -C containerd test -c -o "$RIG/bin/snapshotter-suite" ./suite
build_module soci ./...
build_module conformance tool

# conda_install PACKAGE[=VERSION]: installs it from conda-forge into $RIG/conda/PACKAGE.
conda_install() {
    command -v micromamba >/dev/null || {
        echo "The tests need the package $1: put micromamba on PATH to have it installed." >&2
        exit 1
    }
    echo "Installing $1"
    micromamba create --yes --quiet --prefix "$RIG/conda/${1%=*}" --channel conda-forge "$1" >/dev/null
}

# from_conda PROGRAM PACKAGE[=VERSION]: takes the program from PATH, or else from conda-forge.
from_conda() {
    local found
    [ -x "$RIG/bin/$1" ] && return
    if ! found=$(command -v "$1"); then
        found=$RIG/conda/${2%=*}/bin/$1
        [ -x "$found" ] || conda_install "$2"
    fi
    ln -sf "$found" "$RIG/bin/$1"
}
from_conda actionlint actionlint
from_conda cargo-deny cargo-deny
from_conda crane crane
from_conda cosign cosign
from_conda minio minio-server
from_conda helm kubernetes-helm
from_conda prometheus prometheus
from_conda etcd etcd
from_conda kubectl kubernetes-client=1.34
for program in kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet; do
    from_conda "$program" kubernetes-server=1.34
done
# Debian's runc is too old for pods with user namespaces, so the one on PATH will not do.
[ -x "$RIG/conda/runc/bin/runc" ] || conda_install runc

if ! cmp --silent requirements.txt "$RIG/python/requirements.txt"; then
    echo "Installing the Python tools"
    python3 -m venv "$RIG/python"
    "$RIG/python/bin/pip" install --quiet --requirement requirements.txt
    cp requirements.txt "$RIG/python/"
fi

scratch=$(mktemp -d)
trap 'rm -rf --one-file-system "$scratch"' EXIT
if [ ! -x "$RIG/bin/promtool" ]; then
    echo "Unpacking promtool"
    # Older releases have it in the server's package, and installing that would start a service.
    (cd "$scratch" && { apt-get download -qq promtool || apt-get download -qq prometheus; } 2>/dev/null && dpkg -x ./*.deb prometheus)
    cp "$scratch/prometheus/usr/bin/promtool" "$RIG/bin/"
fi
if ! has_layer base; then
    echo "Making the base layer (some minutes)"
    # Its own mount namespace takes debootstrap's mounts with it, however it ends.
    unshare --mount debootstrap --variant=minbase --include=python3 bookworm "$scratch/base" >/dev/null
    pack_layer base "$scratch/base" --exclude='./var/cache/apt/archives/*.deb' --exclude='./dev/*' .
fi
if ! has_layer numpy; then
    echo "Making the numpy layer"
    install_wheels "$scratch/numpy" numpy==2.2.6
    pack_layer numpy "$scratch/numpy" usr
fi
if [ ! -d "$RIG/machine" ]; then
    echo "Making the root file system of the Kubernetes nodes (some minutes)"
    rm -rf --one-file-system "$RIG/machine.part"
    unshare --mount debootstrap --variant=minbase \
        --include=ca-certificates,conntrack,containernetworking-plugins,iproute2,iptables,systemd \
        bookworm "$RIG/machine.part" >/dev/null
    mv "$RIG/machine.part" "$RIG/machine"
fi
