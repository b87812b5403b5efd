// Command reference exposes the SOCI library's zTOC builder and index codec to the tests.
//
//	reference build   ALGORITHM SPAN LAYER OUTPUT   write the library's zTOC
//	reference compare ALGORITHM SPAN LAYER ZTOC     fail on the first field that differs from the library's
//	reference recode  INDEX                         print the index as the snapshotter would store it
//	reference convert FOLDER DESCRIPTOR             make the library's v2 image, and print its digest
//	reference tar                                   describe archives as Go reads them, for the fuzzer
//
// ALGORITHM is "gzip" or "uncompressed". A layer that the library refuses gives exit status 3.
package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"strconv"

	"github.com/awslabs/soci-snapshotter/soci"
	"github.com/awslabs/soci-snapshotter/ztoc"
)

var errRefused = errors.New("the reference builder refuses this layer")

func main() {
	err := run(os.Args[1:])
	if err == nil {
		return
	}
	fmt.Fprintln(os.Stderr, err)
	if errors.Is(err, errRefused) {
		os.Exit(3)
	}
	os.Exit(1)
}

func run(args []string) error {
	if len(args) == 1 && args[0] == "tar" {
		return describeTars()
	}
	if len(args) == 2 && args[0] == "recode" {
		return recode(args[1])
	}
	if len(args) == 3 && args[0] == "convert" {
		return convert(args[1], args[2])
	}
	if len(args) != 5 || (args[0] != "build" && args[0] != "compare") {
		return errors.New("usage: reference build|compare ALGORITHM SPAN LAYER ZTOC, or reference recode INDEX")
	}
	encoded, err := build(args[1], args[2], args[3])
	if err != nil {
		return err
	}
	if args[0] == "build" {
		return os.WriteFile(args[4], encoded, 0o644)
	}
	return compare(encoded, args[4])
}

func build(algorithm, span, layer string) ([]byte, error) {
	spanSize, err := strconv.ParseInt(span, 10, 64)
	if err != nil {
		return nil, err
	}
	toc, err := ztoc.NewBuilder("reference").BuildZtoc(layer, spanSize, ztoc.WithCompression(algorithm))
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errRefused, err)
	}
	encoded, _, err := ztoc.Marshal(toc)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(encoded)
}

// compare decodes both sides with the library's reader, so it sees what a node would.
func compare(reference []byte, path string) error {
	want, err := ztoc.Unmarshal(bytes.NewReader(reference))
	if err != nil {
		return fmt.Errorf("%w: %w", errRefused, err)
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	got, err := ztoc.Unmarshal(file)
	if err != nil {
		return err
	}
	got.BuildToolIdentifier = want.BuildToolIdentifier
	for i := range min(len(got.FileMetadata), len(want.FileMetadata)) {
		if !reflect.DeepEqual(got.FileMetadata[i], want.FileMetadata[i]) {
			return fmt.Errorf("entry %d:\n got %#v\nwant %#v", i, got.FileMetadata[i], want.FileMetadata[i])
		}
	}
	if !reflect.DeepEqual(got, want) {
		return fmt.Errorf("got  %s\nwant %s", summary(got), summary(want))
	}
	fmt.Println(summary(got))
	return nil
}

func summary(z *ztoc.Ztoc) string {
	return fmt.Sprintf("entries=%d spans=%d digests=%d checkpoint_bytes=%d compressed=%d uncompressed=%d algorithm=%s version=%s",
		len(z.FileMetadata), z.MaxSpanID+1, len(z.SpanDigests), len(z.Checkpoints),
		z.CompressedArchiveSize, z.UncompressedArchiveSize, z.CompressionAlgorithm, z.Version)
}

func recode(path string) error {
	stored, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var index soci.Index
	if err := soci.DecodeIndex(bytes.NewReader(stored), &index); err != nil {
		return err
	}
	encoded, err := soci.MarshalIndex(&index)
	if err != nil {
		return err
	}
	_, err = os.Stdout.Write(encoded)
	return err
}
