#!/usr/bin/env bash
# Makes the layers of one more image, once, and keeps them in the user's cache folder:
#     more-layers.sh serving|jvm|many|rebuilt
set -euo pipefail
source "$(dirname "$0")/../tests/rig/layers.sh"
PACKAGES=usr/local/lib/python3.11/dist-packages

# A web framework and a model library, with what GPT-2 needs beside its weights.
serving() {
    install_wheels "$scratch" transformers==4.46.3 fastapi==0.115.6 httpx==0.28.1 scikit-learn==1.5.2 pandas==2.2.3 numpy==2.2.6
    for file in config.json tokenizer.json vocab.json merges.txt; do
        curl --fail --silent --show-error --location --create-dirs --output "$scratch/model/$file" \
            "${HF_ENDPOINT:-https://huggingface.co}/openai-community/gpt2/resolve/main/$file"
    done
    pack_layer serving "$scratch" usr model
}

# Apache Spark, on OpenJDK.
jvm() {
    micromamba create --yes --quiet --prefix "$scratch/opt/java" --channel conda-forge openjdk=17 >&2
    pack_layer java "$scratch" --no-recursion opt --recursion opt/java
    python3 -m pip install --quiet --root-user-action=ignore --no-deps --no-compile --target "$scratch/opt/spark" pyspark==3.5.3
    pack_layer jvm "$scratch" --no-recursion opt --recursion opt/spark
}

# A notebook's packages, dealt out to 78 layers. As in real images, a few of the layers hold most of the bytes.
many() {
    install_wheels "$scratch" numpy==2.2.6 scipy==1.14.1 pandas==2.2.3 scikit-learn==1.5.2 matplotlib==3.9.3 \
        pyarrow==18.1.0 sympy==1.13.1 jupyterlab==4.3.3 plotly==5.24.1 statsmodels==0.14.4
    mapfile -t entries < <(cd "$scratch" && find "$PACKAGES" -mindepth 1 -maxdepth 1 | LC_ALL=C sort)
    for ((layer = 77; layer >= 0; layer--)); do
        own=()
        for ((nth = layer; nth < ${#entries[@]}; nth += 78)); do own+=("${entries[nth]}"); done
        pack_layer "many-$layer" "$scratch" --no-recursion usr usr/local usr/local/lib usr/local/lib/python3.11 "$PACKAGES" \
            --recursion "${own[@]}"
    done
}

# The PyTorch image as tomorrow's build would make it: its files have new times, and there is one more package.
rebuilt() {
    for layer in base nvidia torch; do
        mkdir "$scratch/$layer"
        tar --extract --use-compress-program pigz --numeric-owner --file "$LAYERS/$layer.tar.gz" --directory "$scratch/$layer"
        [ $layer != torch ] || install_wheels "$scratch/$layer" rich==13.9.4
        # Python ignores a compiled file whose source has another time, so only the other files get a new one.
        find "$scratch/$layer" ! -name "*.py" -exec touch --no-dereference {} +
        mapfile -t entries < <(ls -A "$scratch/$layer")
        pack_layer "$layer-rebuilt" "$scratch/$layer" "${entries[@]}"
        rm -rf "${scratch:?}/$layer"
    done
}

declare -A last=([serving]=serving [jvm]=jvm [many]=many-0 [rebuilt]=torch-rebuilt)
has_layer "${last[$1]}" && exit
echo "Making the layers for: $1" >&2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$1"
