"""Draws healthy clusters of the shapes that sites really have."""

import random

from simulator import hardware
from simulator.hardware import Cluster, Gpu, Node, Noise, Port

_SLOWEST_HEALTHY = 0.92
"""A GPU that is 10% slow is a straggler by the manual's definition, so a draw near that is not a healthy GPU."""


def _port(name, kind, adapter, gbps, efficiency=0.96, **more):
    return Port(name, kind, adapter, gbps, carries=efficiency * gbps / 8, **more)


def _add_nodes(cluster, count, model, make_ports, machine="HGX", gpus=8):
    """`make_ports()` returns each GPU's ports, and the node's other ports."""
    for number in range(len(cluster.nodes) + 1, len(cluster.nodes) + count + 1):
        by_gpu, others = make_ports()
        cards = [
            Gpu(model, at, f"GPU-{number:08x}-{at:04x}-4000-8000-00000000beef", by_gpu[at * len(by_gpu) // gpus])
            for at in range(gpus)
        ]
        ports = [*dict.fromkeys(port for ports in by_gpu for port in ports), *others]
        cluster.nodes.append(Node(f"gpu{number:04}", machine, cards, ports, list(cards)))


def _infiniband(rails=8, gbps=400, adapter="MT4129", others=()):
    def make():
        by_gpu = [[_port(f"mlx5_{at}:1", "InfiniBand", adapter, gbps)] for at in range(rails)]
        return by_gpu, [_port(f"mlx5_{rails + at}:1", *spec[:3], state=spec[3]) for at, spec in enumerate(others)]

    return make


def _efa(each, gbps, others=()):
    def make():
        by_gpu = [[_port(f"rdmap{gpu}s{at}:1", "EFA", None, gbps, 0.9) for at in range(each)] for gpu in range(8)]
        return by_gpu, [_port(name, "InfiniBand", "MT4129", 100) for name in others]

    return make


def hgx(cluster, count, model=hardware.H100):
    storage = cluster.chance.choice(
        [("InfiniBand", "MT4129", 400), ("InfiniBand", "MT4129", 200), ("RoCE", "MT4125", 100)]
    )
    management = ("RoCE", "MT4127", 25, "DOWN")
    _add_nodes(cluster, count, model, _infiniband(others=[(*storage, "ACTIVE")] * 2 + [management] * 2))


def aws_p5(cluster, count):
    cluster.network = "Libfabric"
    _add_nodes(cluster, count, hardware.H100, _efa(4, 100), "p5.48xlarge")


def aws_p6(cluster, count):
    cluster.network = "Libfabric"
    _add_nodes(cluster, count, hardware.B200, _efa(1, 400, ["ibp115s0f0:1", "ibp116s0f0:1"]), "p6-b200.48xlarge")


def roce_bonds(cluster, count):
    shown = cluster.chance.choice([200, 400])  # Some drivers show the rate of one member of the bond.

    def make():
        return [[Port(f"mlx5_bond_{at}:1", "RoCE", "MT4129", shown, carries=0.93 * 50)] for at in range(8)], []

    _add_nodes(cluster, count, hardware.H100, make)


def roce_functions(cluster, count):
    """NCCL fuses the virtual functions of one port into one device."""
    functions, sees_the_ports = cluster.chance.choice([2, 4]), cluster.chance.random() < 0.5

    def make():
        ports = [_port(f"mlx5_{at}:1", "RoCE", "MT4129", 400, 0.93) for at in range(8)]
        by_gpu = [
            [
                Port(f"mlx5_{8 + functions * at + k}:1", "RoCE", "MT4126", 400, function_of=port)
                for k in range(functions)
            ]
            for at, port in enumerate(ports)
        ]
        return by_gpu, ports if sees_the_ports else []

    _add_nodes(cluster, count, hardware.H100, make)


def nvl72(cluster, count):
    ports = _infiniband(4, others=[("RoCE", "MT41692", 200, "ACTIVE")] * 2)
    _add_nodes(cluster, count, hardware.GB200, ports, "GB200 NVL tray", gpus=4)
    first = cluster.chance.randrange(18)
    for at, node in enumerate(cluster.nodes):
        node.rack = (first + at) // 18


def pcie_ethernet(cluster, count, rdma_ports=0):
    gbps, efficiency = cluster.chance.choice([25, 100]), cluster.chance.uniform(0.85, 0.94)
    cluster.network, cluster.socket_gbytes_per_s = "Socket", cluster.chance.uniform(1.5, 3)

    def make():
        unused = [
            _port(f"mlx5_{at}:1", "RoCE", "MT4125", gbps, state="DOWN" if at else "ACTIVE") for at in range(rdma_ports)
        ]
        return [[_port("eth0", "interface", None, gbps, efficiency)]], unused

    _add_nodes(cluster, count, hardware.L40S, make, "4U PCIe server")


def unused_rdma(cluster, count):
    pcie_ethernet(cluster, count, rdma_ports=2)
    if cluster.chance.random() < 0.5:
        cluster.variables = {"NCCL_IB_DISABLE": "1"}
    else:
        cluster.settings = {"fabric": {"transport": "tcp"}}


def cgroups(cluster, count):
    """The job has any two GPUs of each node. They may share a NIC and, on PCIe nodes, a PCIe switch."""
    model, rails = cluster.chance.choice([(hardware.H100, 8), (hardware.H100, 4), (hardware.L40S, 4)])
    _add_nodes(cluster, count, model, _infiniband(rails, 400 if model.nvlinks else 100))
    for node in cluster.nodes:
        positions = sorted(cluster.chance.sample(range(8), 2)) if cluster.chance.random() < 0.7 else [0, 1]
        node.granted = [node.gpus[at] for at in positions]


def mig(cluster, count):
    hgx(cluster, count)
    slices = cluster.chance.choice([2, 3])
    for node in cluster.nodes:
        node.slices = slices


def export_models(cluster, count):
    model = cluster.chance.choice([hardware.H20, hardware.H800, hardware.A800])
    _add_nodes(cluster, count, model, _infiniband(cluster.chance.choice([4, 8]), 200))


def unknown_model(cluster, count):
    hgx(cluster, count, cluster.chance.choice(hardware.UNKNOWN))


def _mixed(cluster, count, usual, other):
    """From one node to half of them are of the `other` build, consecutive or scattered."""
    minority = cluster.chance.randint(1, max(1, count // 2))
    builds = [usual] * (count - minority) + [other] * minority
    if cluster.chance.random() < 0.5:
        cluster.chance.shuffle(builds)
    for build in builds:
        _add_nodes(cluster, 1, *build)


def mixed_gpus(cluster, count):
    other = cluster.chance.choice([(hardware.H200, _infiniband()), (hardware.A800, _infiniband(8, 200, "MT4123"))])
    _mixed(cluster, count, (hardware.H100, _infiniband()), (*other, "Another server"))


def mixed_nics(cluster, count):
    slower = _infiniband(8, 200, cluster.chance.choice(["MT4123", "MT4129"]))
    _mixed(cluster, count, (hardware.H100, _infiniband()), (hardware.H100, slower))


def mixed_boards(cluster, count):
    _mixed(cluster, count, (hardware.H100, _infiniband()), (hardware.H100, _infiniband(), "Another board"))
    pace = cluster.chance.uniform(0.75, 1)  # Healthy H100 hosts gave from 37 to 51 GB/s.
    for node in (node for node in cluster.nodes if node.machine == "Another board"):
        node.host_pace = pace


SHAPES = {
    shape.__name__.replace("_", "-"): shape
    for shape in (
        *(hgx, aws_p5, aws_p6, roce_bonds, roce_functions, nvl72, pcie_ethernet, unused_rdma, cgroups, mig),
        *(export_models, unknown_model, mixed_gpus, mixed_nics, mixed_boards),
    )
}


def draw(shape, count, seed, gpu_spread=(0.005, 0.03), slowest_healthy=_SLOWEST_HEALTHY, **noise):
    """Returns a healthy cluster. Half of all clusters have the most congestion, and the others any amount less."""
    chance = random.Random(f"{shape} {count} {seed}")
    drawn = Noise(chance.uniform(*gpu_spread), min(0.05, chance.uniform(0, 0.1)), chance.random() < 0.5)
    cluster = Cluster(shape, [], drawn._replace(**noise), chance, has_topology=chance.random() < 0.5)
    SHAPES[shape](cluster, count)
    per_leaf = chance.choice([4, 8] if count <= 32 else [16, 32])
    first = chance.choice([0, chance.randrange(per_leaf)])
    for at, node in enumerate(cluster.nodes):
        node.leaf = (first + at) // per_leaf
        for gpu in node.gpus:
            for part in ("compute", "memory", "host-link"):
                while (pace := chance.gauss(1, cluster.noise.gpu_spread)) < slowest_healthy:
                    pass
                gpu.pace[part] = pace
    return cluster
