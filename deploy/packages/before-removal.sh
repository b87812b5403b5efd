#!/bin/sh
# Stops the service, unless the package is being upgraded. dpkg passes "remove" for a removal, and rpm passes 0.
# The cache folder stays, because nodes may still need the indexes in it.
set -e
case $1 in
remove | 0)
    # containerd starts nothing without its snapshotter, so the package stays for as long as the agent must.
    if grep -qs '^ExecStart=/usr/bin/soci-proxy ' /etc/systemd/system/soci-proxy-agent.service; then
        /usr/bin/soci-proxy node-config --remove --fail-if-pending
    fi
    [ ! -d /run/systemd/system ] || systemctl disable --no-reload --now soci-proxy.service
    ;;
esac
