package main

import (
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"

	"github.com/awslabs/soci-snapshotter/soci"
	"github.com/awslabs/soci-snapshotter/soci/store"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/plugins/content/local"
)

// convert reads an image from folder/blobs, writes its v2 form there, and prints that one's digest.
func convert(folder, descriptor string) error {
	var image images.Image
	if err := json.Unmarshal([]byte(descriptor), &image.Target); err != nil {
		return err
	}
	content, err := local.NewStore(folder)
	if err != nil {
		return err
	}
	blobs, err := store.NewSociStore(folder)
	if err != nil {
		return err
	}
	db, err := soci.NewDB(filepath.Join(folder, "artifacts.db"))
	if err != nil {
		return err
	}
	builder, err := soci.NewIndexBuilder(content, blobs, soci.WithArtifactsDb(db))
	if err != nil {
		return err
	}
	converted, err := builder.Convert(context.Background(), image)
	if err != nil {
		return err
	}
	_, err = fmt.Println(converted.Digest)
	return err
}
