#!/bin/sh
# Stops the service, unless the package is being upgraded. dpkg passes "remove" for a removal, and rpm passes 0.
# The cache folder stays, because nodes may still need the indexes in it.
set -e
case $1 in
remove | 0) [ ! -d /run/systemd/system ] || systemctl disable --now soci-proxy.service ;;
esac
