// Command stargz-snapshotter runs the eStargz snapshotter library as a containerd proxy plugin, with the settings that gave
// it the fastest starts. Its arguments are the socket, the state folder, and a registry that speaks plain HTTP.
package main

import (
	"context"
	"log"
	"net"
	"os"

	snapshotsapi "github.com/containerd/containerd/api/services/snapshots/v1"
	"github.com/containerd/containerd/v2/contrib/snapshotservice"
	"github.com/containerd/stargz-snapshotter/service"
	"github.com/containerd/stargz-snapshotter/service/resolver"
	"google.golang.org/grpc"
)

func main() {
	socket, root, registry := os.Args[1], os.Args[2], os.Args[3]
	var config service.Config
	config.NoBackgroundFetch = true
	config.HTTPCacheType, config.FSCacheType = "memory", "memory"
	config.BlobConfig.ChunkSize = 256 << 10
	// The origin, like S3, answers one range for each request.
	config.BlobConfig.ForceSingleRangeMode = true
	config.AttrTimeout, config.EntryTimeout = 3600, 3600
	config.Host = map[string]resolver.HostConfig{registry: {Mirrors: []resolver.MirrorConfig{{Host: registry, Insecure: true}}}}

	snapshotter, err := service.NewStargzSnapshotterService(context.Background(), root, &config)
	if err != nil {
		log.Fatal(err)
	}
	listener, err := net.Listen("unix", socket)
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer()
	snapshotsapi.RegisterSnapshotsServer(server, snapshotservice.FromSnapshotter(snapshotter))
	log.Fatal(server.Serve(listener))
}
