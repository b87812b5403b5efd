# shellcheck shell=bash
# Shared by the scripts that make test images: where the rig lives, and how a folder becomes a layer.

RIG=${XDG_CACHE_HOME:-$HOME/.cache}/soci-proxy-rig
LAYERS=$RIG/layers
mkdir -p "$LAYERS"

# has_layer NAME: whether an earlier run finished it. The diff ID is written last.
has_layer() {
    [ -s "$LAYERS/$1.diffid" ]
}

# pack_layer NAME FOLDER [tar arguments]: writes NAME.tar.gz and NAME.diffid.
pack_layer() {
    local layer=$LAYERS/$1 folder=$2
    shift 2
    tar --create --directory "$folder" --sort=name --numeric-owner --xattrs "$@" | pigz --no-time >"$layer.tar.gz"
    pigz --decompress --stdout "$layer.tar.gz" | openssl dgst -sha256 -r | cut -c1-64 >"$layer.part"
    mv "$layer.part" "$layer.diffid"
}

# install_wheels FOLDER PACKAGE...: installs for the base layer's Python, whatever the host's is.
install_wheels() {
    local folder=$1
    shift
    python3 -m pip install --quiet --root-user-action=ignore --no-warn-conflicts --only-binary=:all: --python-version 3.11 \
        --target "$folder/usr/local/lib/python3.11/dist-packages" "$@"
}
