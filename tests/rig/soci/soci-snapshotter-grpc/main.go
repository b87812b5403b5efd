// Command soci-snapshotter-grpc runs the SOCI snapshotter library as a containerd proxy plugin.
// The library's own daemon lives in a module that cannot be imported.
package main

import (
	"context"
	"errors"
	"flag"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"

	"github.com/awslabs/soci-snapshotter/config"
	socifs "github.com/awslabs/soci-snapshotter/fs"
	"github.com/awslabs/soci-snapshotter/metadata"
	"github.com/awslabs/soci-snapshotter/service"
	crikeychain "github.com/awslabs/soci-snapshotter/service/keychain/cri/v1"
	"github.com/awslabs/soci-snapshotter/service/keychain/dockerconfig"
	"github.com/awslabs/soci-snapshotter/service/resolver"
	"github.com/awslabs/soci-snapshotter/ztoc"
	snapshotsapi "github.com/containerd/containerd/api/services/snapshots/v1"
	"github.com/containerd/containerd/v2/contrib/snapshotservice"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/log"
	bolt "go.etcd.io/bbolt"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func main() {
	address := flag.String("address", "", "Unix socket to serve on")
	root := flag.String("root", "", "state folder")
	configPath := flag.String("config", "", "the snapshotter's TOML file")
	flag.Parse()
	if err := serve(context.Background(), *address, *root, *configPath); err != nil {
		log.L.Fatal(err)
	}
}

func serve(ctx context.Context, address, root, configPath string) error {
	cfg, err := config.NewConfigFromToml(configPath)
	if err != nil {
		return err
	}
	// The file table is rebuilt from zTOCs at each start, so the last one is dropped.
	dbPath := filepath.Join(root, "metadata.db")
	for _, stale := range []string{dbPath, address} {
		if err := os.Remove(stale); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	db, err := bolt.Open(dbPath, 0o600, &bolt.Options{NoFreelistSync: true, InitialMmapSize: 64 << 20, FreelistType: bolt.FreelistMapType})
	if err != nil {
		return err
	}
	files := func(layer *io.SectionReader, toc ztoc.TOC, opts ...metadata.Option) (metadata.Reader, error) {
		return metadata.NewReader(db, layer, toc, opts...)
	}

	server := grpc.NewServer(grpc.UnaryInterceptor(forwardNamespace))
	keychains := []resolver.Credential{dockerconfig.NewDockerConfigKeychain(ctx)}
	if cfg.CRIKeychainConfig.EnableKeychain {
		keychain, images := crikeychain.NewCRIKeychain(ctx, func() (cri.ImageServiceClient, error) {
			conn, err := grpc.NewClient("unix://"+cfg.CRIKeychainConfig.ImageServicePath, grpc.WithTransportCredentials(insecure.NewCredentials()))
			return cri.NewImageServiceClient(conn), err
		})
		cri.RegisterImageServiceServer(server, images)
		keychains = append(keychains, keychain)
	}
	snapshotter, err := service.NewSociSnapshotterService(ctx, root, &cfg.ServiceConfig,
		service.WithCredsFuncs(keychains...), service.WithFilesystemOptions(socifs.WithMetadataStore(files)))
	if err != nil {
		return err
	}
	snapshotsapi.RegisterSnapshotsServer(server, snapshotservice.FromSnapshotter(snapshotter))
	listener, err := net.Listen("unix", address)
	if err != nil {
		return err
	}
	return server.Serve(listener)
}

// forwardNamespace lets the snapshotter's own calls to containerd run in the caller's namespace.
func forwardNamespace(ctx context.Context, request any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	if namespace, ok := namespaces.Namespace(ctx); ok {
		ctx = namespaces.WithNamespace(ctx, namespace)
	}
	return next(ctx, request)
}
