#!/bin/bash
# base-image.sh TAR [PACKAGE,...]: a Debian root file system with Python, from this machine's own package sources.
set -euo pipefail
sources=/etc/apt/sources.list.d/debian.sources
[[ -e $sources ]] || sources=/etc/apt/sources.list
mmdebstrap --quiet --variant=apt "--include=python3,python3-pip,ca-certificates${2:+,$2}" bookworm "$1" "$sources"
