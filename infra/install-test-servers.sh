#!/usr/bin/env bash
# Installs from conda-forge, into DIR/bin, the servers and checkers that the tests run.
# usage: install-test-servers.sh DIR      then: export TEST_SERVERS=DIR/bin
set -euo pipefail

if [ $# -ne 1 ]; then
    echo "usage: $0 DIR" >&2
    exit 2
fi
if ! command -v micromamba >/dev/null; then
    echo "$0 needs micromamba on PATH. Install it, then run this again." >&2
    exit 1
fi

# micromamba takes a prefix without a slash for the name of an environment.
case $1 in /*) prefix=$1 ;; *) prefix=$PWD/$1 ;; esac
if [ -d "$prefix/conda-meta" ]; then verb=install; else verb=create; fi
micromamba "$verb" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    postgresql=18 seaweedfs=4.18 docker-compose=5 kubernetes-client=1.34 kubernetes-server=1.34 etcd=3
