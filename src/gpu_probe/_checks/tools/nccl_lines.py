"""Finds a slow transport or a failed port in the NCCL log lines of an nccl-tests run."""

from gpu_probe._model import part_names
from gpu_probe._model.codes import Code
from gpu_probe._model.config import Limits
from gpu_probe._model.records import Finding
from gpu_probe._parsers.nccl_log import PortError
from gpu_probe._parsers.nccl_tests import NcclLog
from gpu_probe._rules import tables

_SOCKETS = Code(
    "nccl-tests.sockets",
    "NCCL used TCP sockets between the nodes, so the run did not test an RDMA fabric.",
    "Check NCCL_IB_DISABLE, NCCL_NET and NCCL_IB_HCA, and that the job sees /dev/infiniband and its network plug-in.",
)
NO_PEER_ACCESS = Code(
    "nccl-tests.no-peer-access",
    "NCCL copied between NVLink GPUs through the host, because it had no peer access.",
    "Unset NCCL_P2P_DISABLE and NCCL_P2P_LEVEL, and check `nvidia-smi topo -p2p r`, ACS and the IOMMU.",
)
_PORT_ERROR = Code(
    "nccl.port-error",
    "NCCL reported that an RDMA port went down, or that its NIC failed.",
    "On that host, read the port's link_downed counter and the kernel log. Check the cable and the switch port.",
)


def slow_transport(log: NcclLog, limits: Limits) -> Code | None:
    """Returns a code if NCCL used a slower transport than the hardware should offer."""
    between_nodes = len(set(log.hosts)) > 1
    # In an NVLink domain NCCL chooses a network too, but does not use it.
    has_no_other = "socket-network" in log.ways and "nvlink-between-nodes" not in log.ways
    if between_nodes and ("socket" in log.ways or has_no_other):
        return _SOCKETS
    # Copies through the host are normal for PCIe cards, and for the unlinked pairs of a mesh.
    models = [tables.model(name) for name in log.models]
    all_linked = models and all(model.is_module and not model.mesh for model in models) and limits.nvlinks != 0
    return NO_PEER_ACCESS if all_linked and {"through-host", "socket"} & set(log.ways) else None


def port_finding(error: PortError) -> Finding:
    """Returns only a warning, because NCCL also reports the events of ports that it does not use."""
    port = f"port {error.port}" if error.port else "an RDMA port"
    message = f'NCCL reported "{error.event}" on {port}.'
    return _PORT_ERROR("warn", message, node=error.host, parts=part_names.ports(filter(None, [error.port])))
