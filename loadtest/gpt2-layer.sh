#!/usr/bin/env bash
# Makes a layer of GPT-2's weights (OpenAI's, MIT-licensed), once: 500 MB, kept in the user's cache folder.
set -euo pipefail
source "$(dirname "$0")/../tests/rig/layers.sh"
has_layer gpt2 && exit

echo "Making the GPT-2 layer" >&2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
curl --fail --silent --show-error --location --create-dirs --output "$scratch/model/model.safetensors" \
    "${HF_ENDPOINT:-https://huggingface.co}/openai-community/gpt2/resolve/main/model.safetensors"
pack_layer gpt2 "$scratch" model
