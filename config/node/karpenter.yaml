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
    Content-Type: text/x-shellscript; charset="us-ascii"

    #!/bin/bash
    set -euo pipefail

    mkdir -p '/etc/soci-proxy'
    cat >'/etc/soci-proxy/fetch-agent.sh' <<'END'
    # Downloads the agent, unless it is there.
    set -eu
    [ ! -x /opt/soci-proxy/soci-proxy ] || exit 0
    mkdir -p "$(dirname /opt/soci-proxy/soci-proxy)"
    curl --fail --silent --show-error --globoff --location --connect-timeout 5 --max-time 60 --retry 2 \
      --output /opt/soci-proxy/soci-proxy.part "https://proxy.example:5000/v2/_agent/$(uname -m)"
    chmod 755 /opt/soci-proxy/soci-proxy.part
    sync /opt/soci-proxy/soci-proxy.part
    mv /opt/soci-proxy/soci-proxy.part /opt/soci-proxy/soci-proxy
    END

    if ! { sh /etc/soci-proxy/fetch-agent.sh && /opt/soci-proxy/soci-proxy node-config --no-restart --apply --proxy https://proxy.example:5000 --registry 123456789012.dkr.ecr.us-east-1.amazonaws.com,docker.io --pull lazy --way forward --reapply --agent-listen 127.0.0.1:5003 --finish-after 1m; }; then
    echo 'The agent could not be set up, so this node pulls its images in full.' >&2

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
    fi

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
