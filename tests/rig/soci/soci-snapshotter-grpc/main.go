// Command soci-snapshotter-grpc runs the SOCI snapshotter library as a containerd proxy plugin.
//
// The library's own daemon lives in a module that cannot be imported. This one behaves as it does in all that a
// node's life depends on: the flags and their defaults, the files that it keeps, socket activation, readiness
// and signals.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"syscall"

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

const defaultSocket = "/run/soci-snapshotter-grpc/soci-snapshotter-grpc.sock"

func main() {
	address := flag.String("address", defaultSocket, "Unix socket to serve on, or fd:// for the one that systemd passes")
	root := flag.String("root", config.DefaultSociSnapshotterRootPath, "state folder")
	configPath := flag.String("config", config.DefaultConfigPath, "the snapshotter's TOML file")
	wantsVersion := flag.Bool("version", false, "print the library's version")
	flag.Parse()
	if *wantsVersion {
		fmt.Println("soci-snapshotter-grpc version", libraryVersion())
	} else if err := serve(context.Background(), *address, *root, *configPath); err != nil {
		log.L.Fatal(err)
	}
}

func libraryVersion() string {
	build, _ := debug.ReadBuildInfo()
	for _, module := range build.Deps {
		if module.Path == "github.com/awslabs/soci-snapshotter" {
			return module.Version
		}
	}
	return "unknown"
}

func serve(ctx context.Context, address, root, configPath string) error {
	cfg, err := config.NewConfigFromToml(configPath)
	if err != nil {
		return err
	}
	if !cfg.SkipCheckSnapshotterSupported {
		if err := service.Supported(root); err != nil {
			return err
		}
	}
	files, err := fileTables(root, cfg)
	if err != nil {
		return err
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
	listener, err := listen(address)
	if err != nil {
		return err
	}
	defer listener.Close()
	failed, signals := make(chan error, 1), make(chan os.Signal, 1)
	go func() { failed <- server.Serve(listener) }()
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
	if systemd, err := net.Dial("unixgram", os.Getenv("NOTIFY_SOCKET")); err == nil {
		fmt.Fprint(systemd, "READY=1")
	}
	select {
	case err := <-failed:
		return err
	case received := <-signals:
		// Only SIGINT unmounts the layers. SIGTERM leaves mounts behind that no longer answer.
		if received == syscall.SIGINT {
			return snapshotter.Close()
		}
		return nil
	}
}

// fileTables opens the store of the layers' file tables, with whatever earlier runs left in it.
func fileTables(root string, cfg *config.Config) (metadata.Store, error) {
	options := &bolt.Options{NoFreelistSync: true, InitialMmapSize: 64 << 20, FreelistType: bolt.FreelistMapType}
	if cfg.MetadataStore == "db-multi" {
		return metadata.NewMultiReader(filepath.Join(root, "metadata"), metadata.DBMultiOptions{BoltOptions: options}), nil
	}
	options.NoSync = cfg.MetadataDBNoSync
	db, err := bolt.Open(filepath.Join(root, "metadata.db"), 0o600, options)
	return func(layer *io.SectionReader, toc ztoc.TOC, opts ...metadata.Option) (metadata.Reader, error) {
		return metadata.NewReader(db, layer, toc, opts...)
	}, err
}

func listen(address string) (net.Listener, error) {
	if address == "fd://" {
		if os.Getenv("LISTEN_FDS") != "" {
			return net.FileListener(os.NewFile(3, "the socket from systemd"))
		}
		address = defaultSocket
	}
	if err := os.MkdirAll(filepath.Dir(address), 0o711); err != nil {
		return nil, err
	}
	if err := os.RemoveAll(address); err != nil {
		return nil, err
	}
	return net.Listen("unix", address)
}

// forwardNamespace lets the snapshotter's own calls to containerd run in the caller's namespace.
func forwardNamespace(ctx context.Context, request any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	if namespace, ok := namespaces.Namespace(ctx); ok {
		ctx = namespaces.WithNamespace(ctx, namespace)
	}
	return next(ctx, request)
}
