"""Faults of the fabric, and labels, to put into the records of a made-up job."""

from made_up_runs import MODEL, readings

NCCL_WARNING = "NET/IB : Got completion from peer 10.0.0.9<40111> with status=5 opcode=0 len=0 vendor err 249"


def on(*nodes):
    """Makes a change of a function that edits lines. With no node named, it changes all."""
    return lambda edit: lambda node, lines: edit(lines) if node in nodes or not nodes else None


def kind(lines, name):
    return [line for line in lines if line["kind"] == name]


def other_board(*nodes, name="Acme X13, Acme CPU 9000"):
    @on(*nodes)
    def change(lines):
        for stock in readings(lines, "inventory"):
            stock["machine"] = name
        for arrival in kind(lines, "arrival"):
            arrival["hardware"] = f"{name}, {MODEL}, 8 ranks"

    return change


def other_model(name, *nodes):
    def rename(value):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(each, str):
                value[key] = each.replace(MODEL, name)
            elif isinstance(each, dict | list):
                rename(each)

    return on(*nodes)(rename)


def port(number, *nodes, **fields):
    @on(*nodes)
    def change(lines):
        for found in readings(lines, "network"):
            found["ports"][number].update(fields)

    return change


def no_rdma(lines):
    for arrival in kind(lines, "arrival"):
        arrival["adapters"] = []
    for data in readings(lines, "links"):
        if "route" in data:
            data["route"] = {"network": "Socket"}


def slow_rails(share, rails, *nodes):
    """Both ends of a pair see it, with NCCL and with perftest."""

    def change(node, lines):
        met = {node, *(turn.get("partner") for turn in kind(lines, "turn"))}
        for rail in rails if met.intersection(nodes) or not nodes else ():
            for data in readings(lines, "links", rail):
                for timing in data.get("timings", ()):
                    timing[1] /= share
            for port in (port for data in readings(lines, "rdma", rail) for port in data["ports"]):
                port |= {name: share * port[name] for name in ("sent_gbps", "received_gbps", "from_gpu_gbps")}

    return change


def copies(is_hit, *nodes, gbps=None, direct=True):
    @on(*nodes)
    def change(lines):
        for copy in (copy for data in readings(lines, "peer-copies") for copy in data["copies"]):
            if is_hit(*copy[:2]):
                copy[2:4] = [gbps, gbps] if gbps else copy[2], direct

    return change


def scaled(check, field, share, *nodes):
    @on(*nodes)
    def change(lines):
        for data in (data for data in readings(lines, check) if field in data):
            data[field] *= share

    return change


def on_all_gpus(check, at, **fields):
    @on(at)
    def change(lines):
        for section in readings(lines, check):
            section.update(fields)

    return change


def raising(check, detail, *nodes, slots=range(8), state="raised"):
    """The outcome is as gpu-probe 0.1 stored it, with nothing but a `detail`."""

    @on(*nodes)
    def change(lines):
        own = [line for line in lines if line.get("check") == check and line.get("slot") in slots]
        lines[:] = [line for line in lines if line not in own or line["kind"] == "outcome"]
        for outcome in kind(own, "outcome"):
            outcome.update(state=state, detail=detail)

    return change


def stalled_alone(at):
    """The node's own collectives stall, so that it takes no further part in the fabric stage."""
    stall = raising("collectives", "no progress for 60 s", at, state="timeout")
    later = ("node-bandwidth", "framework", "links", "all-nodes", "parallel-groups")

    def change(node, lines):
        stall(node, lines)
        for check in later:
            reason = "left out, because of an earlier problem on the node"
            raising(check, reason, at, slots=(None, *range(8)), state="skipped")(node, lines)
        for arrival in kind(lines, "arrival") if node == at else ():
            arrival["fit"] = False

    return change


def built_with(*nodes, **hardware):
    @on(*nodes)
    def change(lines):
        for reading in (*readings(lines, "drift"), *readings(lines, "spec")):
            reading["hardware"] = reading["hardware"] | hardware

    return change


def nics(count, model="MT4129", firmware="28.43.1014", **fields):
    return [{"name": f"{model}_{n}", "model": model, "firmware": firmware, **fields} for n in range(count)]
