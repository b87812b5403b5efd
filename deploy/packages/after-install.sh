#!/bin/sh
# Creates the service's user, and restarts the service if it is running. A first install does not start it.
set -e
systemd-sysusers soci-proxy.conf
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl try-restart soci-proxy.service
fi
