#!/bin/sh
# Downloads a release of the SOCI snapshotter, checks it, and unpacks the daemon with its licences into the folder $1.
# The Dockerfile sets the variables. SNAPSHOTTER_SHA256 may list one sum for each architecture.
set -eu
archive=soci-snapshotter-$SNAPSHOTTER_VERSION-linux-$TARGETARCH-static.tar.gz
url=$SNAPSHOTTER_RELEASES/v$SNAPSHOTTER_VERSION/$archive
download() {
    curl --fail --silent --show-error --location "$@"
}

mkdir -p "$1"
cd "$1"
download --output "$archive" "$url"
expected=${SNAPSHOTTER_SHA256:-$(download "$url.sha256sum")}
actual=$(sha256sum "$archive" | cut -c1-64)
case $expected in
*"$actual"*) ;;
*) echo "$archive has the SHA-256 $actual, which is not the expected one." >&2 && exit 1 ;;
esac
tar --extract --no-same-owner --file "$archive" --exclude soci
rm "$archive"
sha256sum soci-snapshotter-grpc
