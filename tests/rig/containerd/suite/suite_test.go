// Package suite runs containerd's own tests of a snapshotter against the agent. SOCI_PROXY names the program.
package suite

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	api "github.com/containerd/containerd/api/services/snapshots/v1"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/core/snapshots/proxy"
	"github.com/containerd/containerd/v2/core/snapshots/testsuite"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

// Nothing listens at the proxy's address or at containerd's, since a snapshotter must work without either.
const settings = `proxy = "http://127.0.0.1:1"
registries = ["origin.test"]
containerd = "%[1]s/absent.sock"
data = "%[1]s/data"
run = "%[1]s/run"
mirror = "127.0.0.1:0"
metrics = "127.0.0.1:0"
finish_after = "1m"
`

// start gives each of the suite's tests an agent of its own.
func start(_ context.Context, root string) (snapshots.Snapshotter, func() error, error) {
	config, socket := filepath.Join(root, "agent.toml"), filepath.Join(root, "run", "agent.sock")
	if err := os.WriteFile(config, fmt.Appendf(nil, settings, root), 0o600); err != nil {
		return nil, nil, err
	}
	agent := exec.Command(os.Getenv("SOCI_PROXY"), "agent", "--config", config)
	agent.Stderr = os.Stderr
	if err := agent.Start(); err != nil {
		return nil, nil, err
	}
	for range 3000 {
		if connection, err := net.Dial("unix", socket); err == nil {
			_ = connection.Close()
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	stop := sync.OnceValue(func() error {
		_ = agent.Process.Signal(syscall.SIGTERM)
		return agent.Wait()
	})
	client, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, nil, fmt.Errorf("%w, and the agent ended with %v", err, stop())
	}
	return proxy.NewSnapshotter(api.NewSnapshotsClient(client), "soci-proxy"), stop, nil
}

func TestAgent(t *testing.T) {
	// The name tells the suite that a lower layer's folder cannot be renamed, as on every overlay.
	testsuite.SnapshotterSuite(t, "overlayfs", start)
}
