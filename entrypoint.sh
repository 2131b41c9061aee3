#!/bin/bash
# No arguments: test this node. A gpu-probe command or option: run that. Anything else is run as it is,
# since Pyxis sends its own `sh -c ...` through here.
python=$(command -v python || command -v python3)
[ $# -gt 0 ] || exec "$python" -m gpu_probe.runner --test
case $1 in
run | plan | node | fabric | train | report | bundle | explain | history | drain | retest | prune | drill | checks | template | batch | -h | --help | --version)
    exec "$python" -m gpu_probe "$@" ;;
-*) exec "$python" -m gpu_probe.runner --test "$@" ;;
*) exec "$@" ;;
esac
