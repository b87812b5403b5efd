#!/bin/sh
# Creates the service's user, and restarts the proxy and the agent if they are running. A first install starts neither.
set -e
systemd-sysusers soci-proxy.conf
if [ -d /run/systemd/system ]; then
    # A plain reload can take the GPUs from running containers.
    [ "$(systemctl show --value --property NeedDaemonReload soci-proxy.service)" = no ] || /usr/bin/soci-proxy reload-units
    systemctl try-restart soci-proxy.service
    [ ! -e /etc/soci-proxy/agent.toml ] || systemctl try-restart soci-proxy-agent.service
fi
