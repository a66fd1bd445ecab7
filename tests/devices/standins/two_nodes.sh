#!/bin/bash
# two_nodes.sh COMMAND...: runs COMMAND on node0 (10.0.0.1) and on node1 (10.0.0.2), with NODE in it replaced by 0 or 1.
# The nodes are two new network namespaces, joined by one cable and to nothing else. Each one's own name resolves to
# loopback, as Debian and Ubuntu set it up. Needs root and iproute2.
set -eu
if [ -z "${PLAINVISION_TEST_NODE:-}" ]; then
    PLAINVISION_TEST_NODE=0 exec unshare --net --uts --mount bash "$0" "$@"
fi
node=$PLAINVISION_TEST_NODE other=$((1 - PLAINVISION_TEST_NODE))

if [ "$node" = 0 ]; then
    PLAINVISION_TEST_NODE=1 unshare --net --uts --mount bash "$0" "$@" &
    peer=$!
    while [ "$(readlink /proc/$peer/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.05; done
    ip link add cable0 type veth peer name cable1 netns $peer
fi
until ip link show "cable$node" > /dev/null 2>&1; do sleep 0.05; done
ip link set lo up
ip address add "10.0.0.$((node + 1))/24" dev "cable$node"
ip link set "cable$node" up

hostname "node$node"
hosts=$(mktemp)
trap 'rm -f "$hosts"' EXIT
printf '127.0.0.1 localhost\n127.0.1.1 node%s\n10.0.0.%s node%s\n' "$node" $((other + 1)) "$other" > "$hosts"
mount --bind "$hosts" /etc/hosts # for this mount namespace only

unset GLOO_SOCKET_IFNAME
"${@//NODE/$node}"
if [ "$node" = 0 ]; then wait $peer; fi
