"""Damages a simulated cluster. A fault gets the GPU that it is on or near, and the share of speed that is left."""

from collections.abc import Callable
from typing import NamedTuple

from simulator import platform_readings, storage_readings
from simulator.hardware import Fault


class Kind(NamedTuple):
    inject: Callable
    checks: tuple[str, ...] = ()
    """See `Fault.checks`."""
    applies: Callable = lambda cluster, node: True


def _of_gpu(defect):
    return lambda node, gpu, share: gpu.defects.add(defect)


def _of_node(defect):
    return lambda node, gpu, share: node.defects.add(defect)


def _of_port(defect):
    return lambda node, gpu, share: gpu.ports[0].physical.defects.add(defect)


def _shown(check, **fields):
    return lambda node, gpu, share: gpu.shows[check].update(fields)


def _slow(part):
    return lambda node, gpu, share: gpu.pace.update({part: share * gpu.pace[part]})


def _slow_ports(gpus, share):
    for port in {port.physical for gpu in gpus for port in gpu.ports}:
        port.carries *= share


def _unplug(node, gpu, share):
    """NCCL then sends through the port of another GPU."""
    dead = gpu.ports[0].physical
    for port in (port for port in node.ports if port.physical is dead):
        port.state = "DOWN"
    spare = next(other.ports for other in node.gpus if other.ports[0].state == "ACTIVE")
    for other in (other for other in node.gpus if other.ports[0].physical is dead):
        other.ports = spare


def _lose_lanes(node, gpu, share):
    _slow_ports([gpu], 0.5)
    for port in gpu.ports:
        port.gbps /= 2


def _remove(node, gpu, share):
    node.gpus.remove(gpu)
    node.granted.remove(gpu)
    node.defects.add("lacks-a-gpu")


def _whole(cluster, node):
    return not node.slices


def _several(cluster, node):
    return _whole(cluster, node) and len(node.granted) > 1


def _has_nvlink(cluster, node):
    return _several(cluster, node) and node.granted[0].model.nvlinks


def _networked(cluster, node):
    return _whole(cluster, node) and len(cluster.nodes) > 1


def _has_rdma(cluster, node):
    return _networked(cluster, node) and cluster.network == "IB"


def _in_a_rack(cluster, node):
    return node.rack is not None and sum(other.rack == node.rack for other in cluster.nodes) > 1


KINDS = {
    **{f"wrong-{check}": Kind(_of_gpu(check)) for check in ("matmul", "burn", "memory", "transfer", "sm")},
    "wrong-lowest-bit": Kind(_of_gpu("arithmetic"), ("arithmetic",)),
    "wrong-gradient": Kind(_of_gpu("replay"), ("replay",), _whole),
    "wrong-operator": Kind(_of_gpu("llm"), ("llm",), _whole),
    "wrong-peer-copy": Kind(_of_gpu("peer-copies"), (), _several),
    "wrong-collective": Kind(_of_gpu("collectives"), (), _several),
    "wrong-link": Kind(_of_port("corrupts"), (), _networked),
    "lost-gpu": Kind(_of_gpu("lost")),
    "missing-gpu": Kind(_remove, (), _several),
    "hung-gpu": Kind(_of_gpu("hangs")),
    "xid-under-load": Kind(_of_gpu("xid-under-load")),
    "old-xid": Kind(_of_gpu("old-xid")),
    "uncorrectable-ecc": Kind(_shown("memory-health", uncorrected=2)),
    "remap-failed": Kind(_shown("memory-health", remap_failed=True)),
    "overheated": Kind(_shown("sample", temperature_c=93, throttle_reasons=["hw_slowdown", "hw_thermal"])),
    "power-brake": Kind(_shown("sample", throttle_reasons=["hw_slowdown", "power_brake"])),
    "narrow-pcie": Kind(_shown("pcie", width=4), (), lambda cluster, node: node.rack is None),
    "nvlink-down": Kind(_of_gpu("nvlink-down"), (), _has_nvlink),
    "other-driver": Kind(_of_node("other-driver"), ("drift",), lambda cluster, node: len(cluster.nodes) > 1),
    **{name: Kind(_of_node(name), (), applies) for name, applies in platform_readings.FAULTS.items()},
    "silent-node": Kind(_of_node("falls-silent"), (), _networked),
    **{name: Kind(_of_node(name)) for name in ("corrupts-reads", "corrupts-writes", *storage_readings.ENDS_THE_TEST)},
    "unmounted": Kind(_of_node("unmounted"), (), lambda cluster, node: len(cluster.nodes) > 2),
    "slow-mount": Kind(_of_node("slow-mount"), ("storage",), storage_readings.has_peers),
    "port-down": Kind(_unplug, ("network",), _has_rdma),
    "port-flap": Kind(_of_port("flaps"), (), _has_rdma),
    "packet-loss": Kind(_of_port("loses-packets"), (), _has_rdma),
    "dead-link": Kind(_of_port("drops-everything"), (), _networked),
    "port-at-half-rate": Kind(_lose_lanes, ("network", "links"), _has_rdma),
    "slow-compute": Kind(_slow("compute"), ("burn",)),
    "slow-sm": Kind(_slow("sm")),
    "slow-memory": Kind(_slow("memory"), ("memory",)),
    "slow-host-link": Kind(_slow("host-link"), ("transfer",)),
    "slow-nvlink": Kind(_slow("nvlink"), ("peer-copies", "node-bandwidth"), _has_nvlink),
    "slow-rack-nvlink": Kind(_slow("rack-nvlink"), ("links",), _in_a_rack),
    "slow-rail": Kind(lambda node, gpu, share: _slow_ports([gpu], share), ("links",), _networked),
    "slow-rails": Kind(lambda node, gpu, share: _slow_ports(node.granted, share), ("links",), _networked),
    "slow-gpudirect": Kind(_slow("gpudirect"), (), _has_rdma),
    "slow-nccl": Kind(_slow("nccl"), ("links",), _has_rdma),
    "high-latency": Kind(lambda node, gpu, share: gpu.pace.update(latency=share / 12), (), _has_rdma),
    "slow-host-memory": Kind(
        lambda node, gpu, share: setattr(node, "joint_pace", share / 1.25), ("node-bandwidth",), _several
    ),
}
_OF_LINKS = [name for name in KINDS if name.endswith(("rail", "rails", "-link")) and "host" not in name]


def inject(cluster, name, node, share=0.75, local_rank=None):
    """Does nothing if the node lacks the part."""
    if node.granted and (kind := KINDS[name]).applies(cluster, node):
        gpu = (
            cluster.chance.choice(node.granted) if local_rank is None else node.granted[local_rank % len(node.granted)]
        )
        kind.inject(node, gpu, share)
        cluster.faults.append(Fault(name, node.name, kind.checks))


def damage_leaf(cluster, leaf, share, only_uplinks, local_rank=None):
    """With `local_rank`, the switch is that of one rail."""
    for node in (node for node in cluster.nodes if node.leaf == leaf):
        if not only_uplinks:
            _slow_ports(node.granted if local_rank is None else [node.granted[local_rank % len(node.granted)]], share)
        cluster.faults.append(Fault("leaf-uplinks" if only_uplinks else "leaf", node.name, ("links",)))
    if only_uplinks:
        cluster.uplinks[leaf] = share


def _share(chance):
    """Half of the slow parts have the smallest loss that must be found."""
    return chance.choice([0.75, chance.uniform(0.2, 0.75)])


def draw(cluster):
    """Damages a leaf switch, or from one node to half of them. Their faults are all the same, or each its own."""
    chance, nodes = cluster.chance, cluster.nodes
    leaf = chance.choice(nodes).leaf
    if chance.random() < 0.15 and 2 * sum(node.leaf == leaf for node in nodes) <= len(nodes) and not nodes[0].slices:
        damage_leaf(cluster, leaf, _share(chance), chance.random() < 0.4, chance.choice([None, chance.randrange(8)]))
    while not cluster.faults:
        half = max(1, len(nodes) // 2)
        count = chance.choice([1, half, chance.randint(1, half), chance.randint(1, max(1, half // 4))])
        first = chance.choice([0, chance.randint(0, len(nodes) - count)])
        chosen = nodes[first : first + count] if chance.random() < 0.5 else chance.sample(nodes, count)
        names = chance.choice([list(KINDS), list(KINDS), _OF_LINKS])
        if chance.random() < 0.5:
            name, share, local_rank = chance.choice(names), _share(chance), chance.choice([None, chance.randrange(8)])
            for node in chosen:
                inject(cluster, name, node, share, local_rank)
        else:
            for node in chosen:
                for name in chance.sample(names, chance.choice([1, 1, 2, 3])):
                    inject(cluster, name, node, _share(chance))
    return cluster
