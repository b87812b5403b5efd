#!/usr/bin/env bash
# Builds a release's files into the folder $1, which must be new or empty. docs/releasing.md lists the tools that it needs.
#
# ARCHITECTURES  What to build for [default: amd64 arm64]
# PROFILE        Cargo's profile [default: release]
# Any further arguments are passed to `buildah build`.
set -euo pipefail
mkdir -p "${1:?usage: deploy/release.sh FOLDER [ARGUMENTS OF buildah build]}"
out=$(realpath "$1")
shift
[ -z "$(ls -A "$out")" ] || { echo "$out is not empty." >&2 && exit 1; }
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
umask 022
version=$(cargo metadata --locked --no-deps --format-version 1 | jq -r '.packages[] | select(.name == "soci-proxy").version')
summary="A registry proxy that makes container images start lazily"

# Only the last step links statically, so on amd64 the dependencies are those of an ordinary build.
build_binary() {
    local options=() prefix=
    if [ "$machine" != "$(uname -m)" ]; then
        prefix=$machine-linux-gnu-
    fi
    if [ -n "$prefix" ] || [ "$machine" = aarch64 ]; then
        options=(--target "$target" --config "target.$target.linker='${prefix}gcc'")
    fi
    # On arm64, glibc's static libraries reach only 4,096 entries of the global offset table, which position-independent
    # crates would fill. A static binary is not position-independent there in any case.
    if [ "$machine" = aarch64 ]; then
        options+=(--config "target.$target.rustflags=['-C', 'relocation-model=static']")
    fi
    local built
    built=$(cargo rustc --locked --profile "${PROFILE:-release}" --bin soci-proxy "${options[@]}" \
        --message-format json-render-diagnostics -- -C target-feature=+crt-static | jq -r '.executable // empty')
    mkdir -p "$root/usr/bin"
    "${prefix}strip" -o "$root/usr/bin/soci-proxy" "$built"
}

lay_out_files() {
    install -D -m 644 config/soci-proxy.toml "$root/etc/soci-proxy/config.toml"
    install -D -m 644 LICENSE "$root/usr/share/doc/soci-proxy/copyright"
    install -D -m 644 deploy/packages/sysusers.conf "$root/usr/lib/sysusers.d/soci-proxy.conf"
    mkdir -p "$root/usr/lib/systemd/system"
    sed s,/usr/local/bin/,/usr/bin/, deploy/systemd/soci-proxy.service >"$root/usr/lib/systemd/system/soci-proxy.service"
}

# The SBOM lists the crates in the binary, and the C library. It is in the CycloneDX format.
write_sbom() {
    local glibc
    glibc=$(echo __GLIBC__.__GLIBC_MINOR__ | "$machine-linux-gnu-gcc" -E -P -include features.h - | tr -d ' \n')
    cargo tree --locked --package soci-proxy --target "$target" --edges normal,no-proc-macro --prefix none --format '{l}|{p}' |
        jq --raw-input --null-input --arg version "$version" --arg glibc "$glibc" '
            [inputs | capture("(?<licence>.*)\\|(?<name>\\S+) v(?<version>\\S+)")] | unique |
            map(.purl = "pkg:cargo/\(.name)@\(.version | @uri)") + [{name: "glibc", version: $glibc, licence: "LGPL-2.1-or-later"}] |
            {bomFormat: "CycloneDX", specVersion: "1.5", version: 1,
             metadata: {component: {type: "application", name: "soci-proxy", version: $version}},
             components: map({type: "library", licenses: [{expression: (.licence | gsub("/"; " OR "))}]} + del(.licence))}'
}

build_rpm() {
    cat >"$work/soci-proxy.spec" <<END
Name: soci-proxy
Version: ${version//-/\~}
Release: 1
Summary: $summary
License: Apache-2.0
Requires: ca-certificates, systemd
%description
$summary.
%install
cp -a "$root/etc" "$root/usr" %{buildroot}/
%post
$(<deploy/packages/after-install.sh)
%preun
$(<deploy/packages/before-removal.sh)
%files
/usr/bin/soci-proxy
/usr/lib/*/soci-proxy.conf
/usr/lib/systemd/system/soci-proxy.service
/usr/share/doc/soci-proxy
%dir /etc/soci-proxy
%config(noreplace) /etc/soci-proxy/config.toml
END
    rpmbuild --quiet -bb --target "$machine-linux" --define "_topdir $work/rpm" --define "_rpmdir $out" \
        --define '_rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm' \
        --define '__os_install_post %{nil}' --define '_build_id_links none' "$work/soci-proxy.spec"
}

build_deb() {
    install -D deploy/packages/after-install.sh "$root/DEBIAN/postinst"
    install -D deploy/packages/before-removal.sh "$root/DEBIAN/prerm"
    echo /etc/soci-proxy/config.toml >"$root/DEBIAN/conffiles"
    cat >"$root/DEBIAN/control" <<END
Package: soci-proxy
Version: ${version//-/\~}
Architecture: $architecture
Maintainer: The soci-proxy project
Installed-Size: $(du -sk "$root/usr" | cut -f1)
Depends: ca-certificates, systemd | systemd-sysusers
Section: admin
Priority: optional
Description: $summary
END
    dpkg-deb --root-owner-group -Zgzip --build "$root" "$out" >/dev/null
}

buildah() {
    command buildah --root "$work/images" --runroot "$work/run" --storage-driver vfs "$@"
}

# The static binary takes the place of the Dockerfile's compiling stage.
build_image() {
    install -D "$root/usr/bin/soci-proxy" "$work/stage/out/bin/soci-proxy"
    mkdir -p "$work/stage/out/cache"
    buildah build --quiet --platform "linux/$architecture" --manifest soci-proxy --build-context build="$work/stage" "$@" .
}

for architecture in ${ARCHITECTURES:-amd64 arm64}; do
    case $architecture in
    amd64) machine=x86_64 ;;
    arm64) machine=aarch64 ;;
    *) echo "ARCHITECTURES may name amd64 and arm64, but not $architecture." >&2 && exit 1 ;;
    esac
    target=$machine-unknown-linux-gnu root=$work/$architecture name=soci-proxy-$version-linux-$architecture
    build_binary
    lay_out_files
    write_sbom | tee "$root/usr/share/doc/soci-proxy/sbom.cdx.json" >"$out/$name.cdx.json"
    tar --create --gzip --owner 0 --group 0 --file "$out/$name.tar.gz" -C "$PWD" LICENSE -C "$root/usr/bin" soci-proxy
    build_rpm
    build_deb
    build_image "$@"
done
buildah manifest push --quiet --all soci-proxy "oci-archive:$out/soci-proxy-$version-image.tar"
helm package deploy/helm/soci-proxy --version "$version" --app-version "$version" --destination "$out"
cd "$out"
sha256sum -- * >"$work/sums"
mv "$work/sums" SHA256SUMS
