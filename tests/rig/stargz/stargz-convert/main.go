// Command stargz-convert turns a layer into zstd:chunked, with the settings that gave eStargz the fastest starts.
//
// Its arguments are the layer, a JSON list of the files to put first, and the file to write. It prints the new layer's diff ID
// and annotations as JSON.
package main

import (
	"encoding/json"
	"io"
	"log"
	"os"

	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/containerd/stargz-snapshotter/estargz/zstdchunked"
	"github.com/klauspost/compress/zstd"
)

type compression struct {
	*zstdchunked.Compressor
	*zstdchunked.Decompressor
}

// Writer keeps zstd's window small, since the snapshotter allocates one for each chunk that it reads.
func (compression) Writer(to io.Writer) (estargz.WriteFlushCloser, error) {
	return zstd.NewWriter(to, zstd.WithWindowSize(256<<10), zstd.WithEncoderConcurrency(1), zstd.WithLowerEncoderMem(true))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	var first, missing []string
	must(0, json.Unmarshal(must(os.ReadFile(os.Args[2])), &first))
	layer, annotations := must(os.Open(os.Args[1])), map[string]string{}
	chunked := compression{&zstdchunked.Compressor{CompressionLevel: zstd.SpeedDefault, Metadata: annotations}, &zstdchunked.Decompressor{}}
	blob := must(estargz.Build(io.NewSectionReader(layer, 0, must(layer.Stat()).Size()), estargz.WithCompression(chunked),
		estargz.WithChunkSize(1<<20), estargz.WithPrioritizedFiles(first), estargz.WithAllowPrioritizeNotFound(&missing)))
	must(io.Copy(must(os.Create(os.Args[3])), blob))
	must(0, blob.Close())
	annotations[estargz.TOCJSONDigestAnnotation] = blob.TOCDigest().String()
	must(0, json.NewEncoder(os.Stdout).Encode(map[string]any{"diff_id": blob.DiffID(), "annotations": annotations}))
}
