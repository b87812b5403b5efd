name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write
  packages: write

jobs:
  release:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the crate's version
        run: grep --line-regexp --fixed-strings "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - name: Install the tools
        run: |
          sudo apt-get update
          sudo apt-get install --yes buildah gcc-aarch64-linux-gnu jq rpm skopeo
          rustup toolchain install 1.95.0 --profile minimal --target aarch64-unknown-linux-gnu
          rustup default 1.95.0
      - name: Build
        run: buildah unshare deploy/release.sh dist
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          version=${GITHUB_REF_NAME#v}
          skopeo login --username "$GITHUB_ACTOR" --password-stdin ghcr.io <<<"$GH_TOKEN"
          skopeo copy --all "oci-archive:dist/soci-proxy-$version-image.tar" "docker://ghcr.io/${GITHUB_REPOSITORY,,}:$version"
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
