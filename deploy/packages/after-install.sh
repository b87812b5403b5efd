#!/bin/sh
# Creates the service's user, and restarts the proxy and the agent if they are running. A first install starts neither.
set -e
systemd-sysusers soci-proxy.conf
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl try-restart soci-proxy.service
    [ ! -e /etc/soci-proxy/agent.toml ] || systemctl try-restart soci-proxy-agent.service
fi
