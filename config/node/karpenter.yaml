apiVersion: karpenter.k8s.aws/v1
kind: EC2NodeClass
metadata:
  name: soci-proxy
spec:
  role: "KarpenterNodeRole-my-cluster"
  amiSelectorTerms:
    - alias: al2023@latest
  # Room for every image, unpacked: even a lazy one becomes local in the background.
  blockDeviceMappings:
    - deviceName: /dev/xvda
      ebs:
        volumeSize: 200Gi
        volumeType: gp3
        # In MiB/s. The default of 125 is slower than a prefetch or a pull writes.
        throughput: 600
        encrypted: true
  subnetSelectorTerms:
    - tags:
        karpenter.sh/discovery: "my-cluster"
  securityGroupSelectorTerms:
    - tags:
        karpenter.sh/discovery: "my-cluster"
  userData: |
    MIME-Version: 1.0
    Content-Type: multipart/mixed; boundary="soci-proxy"

    --soci-proxy
    Content-Type: application/node.eks.aws

    apiVersion: node.eks.aws/v1alpha1
    kind: NodeConfig
    spec:
      containerd:
        config: |
          [plugins."io.containerd.cri.v1.images"]
          snapshotter = "soci"
          disable_snapshot_annotations = false

          [plugins."io.containerd.cri.v1.images".registry]
          config_path = "/etc/containerd/certs.d"

          [plugins."io.containerd.transfer.v1.local"]
          config_path = "/etc/containerd/certs.d"

          [[plugins."io.containerd.transfer.v1.local".unpack_config]]
          platform = "linux"
          snapshotter = "soci"

          [[plugins."io.containerd.transfer.v1.local".unpack_config]]
          platform = "linux"
          snapshotter = "overlayfs"

          [proxy_plugins.soci]
          type = "snapshot"
          address = "/run/soci-snapshotter-grpc/soci-snapshotter-grpc.sock"
          capabilities = ["remap-ids", "multi-remap-ids"]

          [proxy_plugins.soci.exports]
          root = "/var/lib/soci-snapshotter-grpc"
          enable_remote_snapshot_annotations = "true"
      kubelet:
        config:
          imageServiceEndpoint: unix:///run/soci-snapshotter-grpc/soci-snapshotter-grpc.sock

    --soci-proxy
    Content-Type: text/x-shellscript; charset="us-ascii"

    #!/bin/bash
    set -euo pipefail

    mkdir -p '/etc/containerd/certs.d/123456789012.dkr.ecr.us-east-1.amazonaws.com'
    cat >'/etc/containerd/certs.d/123456789012.dkr.ecr.us-east-1.amazonaws.com/hosts.toml' <<'END'
    [host."https://proxy.example:5000"]
    capabilities = ["pull", "resolve"]
    dial_timeout = "3s"
    END

    mkdir -p '/etc/containerd/certs.d/docker.io'
    cat >'/etc/containerd/certs.d/docker.io/hosts.toml' <<'END'
    [host."https://proxy.example:5000"]
    capabilities = ["pull", "resolve"]
    dial_timeout = "3s"
    END

    mkdir -p '/etc/soci-snapshotter-grpc'
    cat >'/etc/soci-snapshotter-grpc/config.toml' <<'END'
    mount_timeout_sec = 600
    resolve_result_entry = 512

    [pull_modes.soci_v1]
    enable = true

    [pull_modes.soci_v2]
    enable = true

    [pull_modes.parallel_pull_unpack]
    enable = false

    [prefetch]
    enable = true

    [blob]
    max_retries = 70
    min_wait_msec = 100
    max_wait_msec = 5000
    fetching_timeout_sec = 900

    [background_fetch]
    disable = false
    fetch_period_msec = 100

    [content_store]
    containerd_address = "/run/containerd/containerd.sock"

    [snapshotter]
    allow_invalid_mounts_on_restart = true

    [cri_keychain]
    enable_keychain = true
    image_service_path = "/run/containerd/containerd.sock"

    [[resolver.host."123456789012.dkr.ecr.us-east-1.amazonaws.com".mirrors]]
    host = "http://123456789012.dkr.ecr.us-east-1.amazonaws.com"
    insecure = true

    [[resolver.host."docker.io".mirrors]]
    host = "http://registry-1.docker.io"
    insecure = true
    END

    mkdir -p '/etc/systemd/system/containerd.service.d'
    cat >'/etc/systemd/system/containerd.service.d/soci-proxy.conf' <<'END'
    [Unit]
    Wants=soci-snapshotter.service
    After=soci-snapshotter.service
    Wants=soci-proxy-agent.service
    END

    mkdir -p '/etc/systemd/system'
    cat >'/etc/systemd/system/soci-proxy-agent.service' <<'END'
    [Unit]
    Description=soci-proxy's agent, which looks after this node's lazy images
    ConditionFileIsExecutable=/usr/local/bin/soci-proxy
    StartLimitIntervalSec=0

    [Service]
    ExecStart=/usr/local/bin/soci-proxy agent --registry 123456789012.dkr.ecr.us-east-1.amazonaws.com --agent-listen 127.0.0.1:5003 --free-disk-above 80
    Restart=always
    RestartSec=5
    Environment=HOME=/root
    # Huge pages would treble its memory.
    Environment=MIMALLOC_ALLOW_THP=0
    END

    mkdir -p '/etc/systemd/system/soci-snapshotter.service.d'
    cat >'/etc/systemd/system/soci-snapshotter.service.d/soci-proxy.conf' <<'END'
    [Service]
    Environment=HTTP_PROXY=https://proxy.example:5000
    Environment=NO_PROXY=localhost,169.254.0.0/16,fd00:ec2::/32
    Environment=GODEBUG=http2client=0
    Restart=always
    RestartSec=1
    ExecStartPre=-/usr/local/bin/soci-proxy agent --before-snapshotter
    RuntimeDirectory=soci-proxy-snapshotter
    RuntimeDirectoryMode=0700
    ExecStartPre=-/bin/sh -c 'echo "HTTP_PROXY=https://$$(cat /proc/sys/kernel/random/uuid)@proxy.example:5000" >/run/soci-proxy-snapshotter/environment'
    EnvironmentFile=-/run/soci-proxy-snapshotter/environment
    END

    mkdir -p '/etc/systemd/system/containerd.service.d'
    cat >'/etc/systemd/system/containerd.service.d/soci-pause.conf' <<'END'
    [Service]
    ExecStartPost=-/usr/bin/ctr --namespace k8s.io images import --local --snapshotter soci /etc/eks/pause.tar
    END

    systemctl daemon-reload

    mkdir -p '/etc/soci-proxy'
    cat >'/etc/soci-proxy/install-ecr-helper.sh' <<'END'
    set -eu
    [ ! -e /root/.docker/config.json ] || exit 0
    dnf install -y amazon-ecr-credential-helper
    mkdir -p /root/.docker
    echo '{"credHelpers":{"123456789012.dkr.ecr.us-east-1.amazonaws.com":"ecr-login"}}' >/root/.docker/config.json
    END

    systemd-run --no-block --nice=10 --unit=soci-proxy-ecr-helper /bin/sh /etc/soci-proxy/install-ecr-helper.sh

    --soci-proxy--
