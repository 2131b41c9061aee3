"""Made-up lines of kernel logs, worded as the kernel and its drivers word them."""

NIC, NIC_PART = "mlx5_core 0000:5e:00.0", "pci:0000:5e:00.0"
PORT, PORT_PART = "pcieport 0000:3a:01.0", "pci:0000:3a:01.0"
APEI = "{1}[Hardware Error]: Hardware error from APEI Generic Hardware Error Source: 4"


def apei(severity, section, *details):
    corrected = ["It has been corrected by h/w and requires no further action"] * (severity == "corrected")
    lines = [*corrected, f"event severity: {severity}", f" Error 0, type: {severity}", f"  section_type: {section}"]
    return [APEI, *(f"{{1}}[Hardware Error]: {line}" for line in (*lines, *details, "  version: 3.0"))]


def corrected(place):
    return [
        f"{PORT}: AER: Corrected error received: {place}",
        f"mlx5_core {place}: PCIe Bus Error: severity=Corrected, type=Physical Layer, (Receiver ID)",
        f"mlx5_core {place}:    [ 0] RxErr                  (First)",
    ]


# Under each signature and its status are lines: the part that the finding names, a bar, and the kernel's message.
_FAULTS = f"""
gpu-reset-required fail
|NVRM: GPU0 nvCheckOkFailedNoLog: Check failed: Reset required [NV_ERR_RESET_REQUIRED] (0x00000062) @ mem.c:17

gpu-reboot-required fail
|NVRM: nvGpuOpsReportFatalError: uvm encountered global fatal error 0x60, requiring os reboot to recover.

nvlink-discovery-failed fail
|NVRM: knvlinkDiscoverPostRxDetLinks_GB100: Getting peer12's postRxDetLinkMask failed!
|NVRM: GPU3 knvlinkUpdatePostRxDetectLinkMask_IMPL: Failed to update Rx Detect Link mask!

peermem-not-loaded warn
|nvidia_peermem: disagrees about version of symbol ib_register_peer_memory_client

nic-reset warn
{NIC_PART}|ena 0000:5e:00.0 ens6: Keep alive watchdog timeout.

nic-transmit-timeout warn
net:ibp94s0|ibp94s0: transmit timeout: latency 2210 msecs

pcie-device-not-ready fail
{NIC_PART}|{NIC}: not ready 65535ms after FLR; giving up

device-probe-failed warn
{NIC_PART}|bnxt_en: probe of 0000:5e:00.0 failed with error -5
{NIC_PART}|{NIC}: probe with driver mlx5_core failed with error -110

critical-temperature fail
|thermal thermal_zone2: acpitz: critical temperature reached

cpu-throttled warn
|mce: CPU40: Core temperature above threshold, cpu clock throttled (total events = 52110)

iommu-timeout warn
|DMAR: VT-d detected Invalidation Time-out Error: SID 5e00

disk-io-error warn
disk:nvme3n1|nvme3n1: Read(0x2) @ LBA 99120, 256 blocks, Unrecovered Read Error (sct 0x2 / sc 0x81) DNR
disk:4:0:1:0|sd 4:0:1:0: Device offlined - not ready after error recovery

raid-disk-failed warn
disk:md127|md/raid:md127: raid level 5 active with 3 out of 4 devices, algorithm 2

raid-controller-failed warn
{NIC_PART}|megaraid_sas 0000:5e:00.0: Found FW in FAULT state, will reset adapter scsi0.

file-server-lost warn
server:10.1.0.9@o2ib1|LNetError: 77:0:(o2iblnd_cb.c:3442:kiblnd_check_conns()) Timed out RDMA with 10.1.0.9@o2ib1 (9)
server:mds1|ceph: mds1 reconnect denied

nic-overheated warn
{NIC_PART}|{NIC}: port_module:254:(pid 0): Port module event[error]: module 1, Cable error, High Temperature
{NIC_PART}|{NIC}: temp_warn:173:(pid 0): High temperature on sensors with bit set 0 1

nic-cable-error warn
{NIC_PART}|{NIC}: Port module event[error]: module 0, Cable error, Bus stuck (I2C or data shorted)
|mlx5_core: Port module event[error]: module 0, Cable error, Power budget exceeded

nic-firmware-failed fail
{NIC_PART}|{NIC}: poll_health:819:(pid 0): device's health compromised - reached miss count
{NIC_PART}|{NIC}: poll_health:971:(pid 0): Fatal error 1 detected
{NIC_PART}|{NIC}: print_health_info:431:(pid 0): Health issue observed, irisc not responding, severity(3) ERROR:
{NIC_PART}|{NIC}: wait_func:1137:(pid 9): CREATE_MKEY(0x200) timeout. Will cause a leak of a command resource
{NIC_PART}|{NIC}: probe_one:1952:(pid 9): mlx5_init_one failed with error code -110
{NIC_PART}|bnxt_en 0000:5e:00.0 eth2: Firmware fatal reset event received

nic-power-low warn
{NIC_PART}|{NIC}: mlx5_pcie_event:299:(pid 9): Detected insufficient power on the PCIe slot (27W).

nic-transmit-timeout warn
net:eth2|NETDEV WATCHDOG: eth2 (mlx5_core): transmit queue 7 timed out
{NIC_PART}|{NIC} eth2: NETDEV WATCHDOG: CPU: 3: transmit queue 7 timed out 15003 ms

pcie-fatal fail
{NIC_PART}|{PORT}: AER: Multiple Uncorrected (Fatal) error received: 0000:5e:00.0
{NIC_PART}|{NIC}: AER: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Inaccessible, (Unregistered Agent ID)
{NIC_PART}|{PORT}: DPC: containment event, status:0x2005, ERR_FATAL received from 0000:5e:00.0
{PORT_PART}|{PORT}: DPC: containment event, status:0x1f01 source:0x0000
pci:0000:05:00.0|nvidia-nvswitch 0000:05:00.0: PCIe Bus Error: severity=Uncorrected (Fatal), type=Data Link Layer

pcie-uncorrected warn
{NIC_PART}|{PORT}: AER: Uncorrectable (Non-Fatal) error message received from 0000:5e:00.0

pcie-recovery-failed warn
{PORT_PART}|{PORT}: AER: device recovery failed

pcie-link-down warn
{PORT_PART}|{PORT}: pciehp: Slot(104): Link Down

panic fail
|Kernel panic - not syncing: VFS: Unable to mount root fs on unknown-block(0,0)

memory-uncorrectable fail
dimm:P1-DIMMA1|EDAC MC0: 1 UE memory scrubbing error on P1-DIMMA1 (channel:0 slot:0 page:0x5a11 offset:0x0)
|EDAC MC1: 1 UE Multi-bit ECC on unknown memory (node:1 card:2)
|mce: Uncorrected hardware memory error in user-access at 5a11c20040
|Memory failure: 0x5a11c20: recovery action for dirty LRU page: Recovered

memory-corrected-storm warn
dimm:mc#0csrow#2channel#1|EDAC MC0: 4031 CE on mc#0csrow#2channel#1 (csrow:2 channel:1 page:0x0)

machine-check fail
cpu:3|mce: [Hardware Error]: CPU 3: Machine Check Exception: 5 Bank 4: b200000000070f0f
cpu:3|mce: [Hardware Error]: CPU 3: Machine Check: 0 Bank 5: bea0000000000108
cpu:8|[Hardware Error]: CPU:8 (19:11:1) MC1_STATUS[Over|UE|MiscV|AddrV|PCC|TCC]: 0xfea00000000c0135
cpu:70|SError Interrupt on CPU70, code 0x00000000be000011 -- SError

firmware-fatal-error fail
|{{2}}[Hardware Error]: event severity: fatal

firmware-uncorrected-error warn
|{{2}}[Hardware Error]: event severity: recoverable

hard-lockup fail
|NMI watchdog: Watchdog detected hard LOCKUP on cpu 17
|watchdog: CPU5: Watchdog detected hard LOCKUP on cpu 6

soft-lockup warn
|watchdog: BUG: soft lockup - CPU#52 stuck for 26s! [python:40112]

rcu-stall warn
|rcu: INFO: rcu_sched self-detected stall on CPU
|rcu: INFO: rcu_preempt detected stalls on CPUs/tasks:

hung-task warn
|INFO: task kworker/u448:2:9113 blocked for more than 122 seconds.

oops fail
|BUG: kernel NULL pointer dereference, address: 0000000000000008
|BUG: unable to handle page fault for address: ffffb1c5c0a01000
|general protection fault, probably for non-canonical address 0xdead000000000122: 0000 [#1] SMP NOPTI
|kernel BUG at mm/slub.c:553!
|Internal error: Oops: 0000000096000004 [#1] SMP

nvme-failed fail
disk:nvme0|nvme nvme0: controller is down; will reset: CSTS=0xffffffff, PCI_STATUS=0xffff
disk:nvme12|nvme nvme12: Disabling device after reset failure: -19

nvme-timeout warn
disk:nvme1|nvme nvme1: I/O 512 QID 7 timeout, reset controller
disk:nvme1|nvme nvme1: I/O tag 33 (a021) opcode 0x2 (I/O Cmd) QID 4 timeout, aborting req_op:READ(0) size:4096

disk-medium-error fail
disk:nvme2n1|critical medium error, dev nvme2n1, sector 88120 op 0x0:(READ) flags 0x0 phys_seg 1 prio class 2

disk-io-error warn
disk:sda|blk_update_request: I/O error, dev sda, sector 2048 op 0x1:(WRITE) flags 0x800
disk:dm-3|Buffer I/O error on dev dm-3, logical block 0, lost async page write

raid-disk-failed warn
disk:nvme3n1|md/raid1:md0: Disk failure on nvme3n1, disabling device.

filesystem-failed fail
disk:md0|EXT4-fs (md0): Remounting filesystem read-only
disk:nvme0n1p2|Aborting journal on device nvme0n1p2-8.
disk:dm-0|XFS (dm-0): Filesystem has been shut down due to log error (0x2).
disk:sdb|XFS (sdb): Log I/O Error Detected.  Shutting down filesystem
disk:sdb|BTRFS info (device sdb: state EA): forced readonly

filesystem-error warn
disk:sda1|EXT4-fs error (device sda1): ext4_lookup:1855: inode #2: comm ls: deleted inode referenced: 12
disk:md127|XFS (md127): Metadata CRC error detected at xfs_agf_read_verify+0x95/0x110 [xfs], xfs_agf block 0x1

file-server-lost warn
server:10.0.0.9|nfs: server 10.0.0.9 not responding, still trying
"""
FAULTS = [
    (*heading.split(), *line.split("|", 1))
    for heading, *lines in (block.splitlines() for block in _FAULTS.strip().split("\n\n"))
    for line in lines
]

NOT_UNDERSTOOD = [
    "BUG: Bad page state in process python pfn:1a2b3c",
    "BUG: something that no kernel has said yet",
    "mce: [Hardware Error]: TSC 8b58e69ed9 ADDR 1234",
    "NMI: PCI system error (SERR) for reason a1 on CPU 0.",
]

OOM_KILL = [
    "python invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0, oom_score_adj=0",
    "CPU: 9 PID: 4242 Comm: python Tainted: P           OE",
    "Call Trace:",
    " dump_stack_lvl+0x4a/0x63",
    "Memory cgroup out of memory: Killed process 4242 (python) total-vm:9000kB",
]

HEALTHY = f"""
Kernel command line: ro panic=10 softlockup_panic=1 hung_task_panic=0 oops=panic mce=ignore_ce pci=noaer
{PORT}: AER: enabled with IRQ 31
{PORT}: DPC: error containment capabilities: Int Msg #0, RPExt+ PoisonedTLP+ SwTrigger+ RP PIO Log 4, DL_ActiveErr+
{PORT}: pciehp: Slot(104): Link Down/Up ignored (recovered by DPC)
BUG: arch topology borken
BERT: [Hardware Error]: Skipped 1 error records
{PORT}: AER: Corrected error received: 0000:5e:00.0
acpi PNP0A08:00: _OSC: platform does not support [AER LTR DPC]
pci 0000:1b:00.0: BAR 8: failed to assign [mem size 0x2000000000 64bit pref]
mce: CPU supports 32 MCE banks
mce: CPU0: Thermal monitoring enabled (TM1)
mce: [Hardware Error]: Machine check events logged
MCE: In-kernel MCE decoding enabled.
RAS: Correctable Errors collector initialized.
HEST: Enabling Firmware First mode for corrected errors.
ACPI: Hardware Error Device [HED0]
GHES: APEI firmware first mode is enabled by APEI bit and WHEA _OSC.
ERST: Error Record Serialization Table (ERST) support is initialized.
NMI watchdog: Enabled. Permanently consumes one hw-PMU counter.
watchdog: Hard watchdog permanently disabled
rcu: RCU calculated value of scheduler-enlistment delay is 25 jiffies.
rcu: \tRCU CPU stall warnings timeout set to 60 (rcu_cpu_stall_timeout).
EDAC MC: Ver: 3.0.0
EDAC MC0: Giving out device to module i10nm_edac controller Intel_10nm Socket#0 IMC#0: DEV 0000:fe:0c.0 (INTERRUPT)
EDAC MC0: 1 CE memory read error on CPU_SrcID#0_MC#0_Chan#0_DIMM#0 (channel:0 slot:0)
[Firmware Bug]: TSC doesn't count with P0 frequency!
ACPI BIOS Error (bug): Could not resolve symbol [\\_SB.PC00], AE_NOT_FOUND (20230628/psargs-330)
RETBleed: WARNING: Spectre v2 mitigation leaves CPU vulnerable to RETBleed attacks, data leaks possible!
DEBUG: the driver's tracing is on
DMAR: DRHD base: 0x000000d97fc000 flags: 0x0
{NIC}: firmware version: 28.39.1002
{NIC}: Port module event: module 0, Cable unplugged
{NIC}: mlx5_pcie_event:301:(pid 9): PCIe slot advertised sufficient power (75W).
{NIC}: mlx5_cmd_out_err:838:(pid 9): ACCESS_REG(0x805) op_mod(0x1) failed, status bad operation(0x2)
mlx5_core 0000:5e:00.1 eth3: Link down
ata3: SATA link down (SStatus 0 SControl 300)
nvme nvme0: Shutdown timeout set to 10 seconds
nvme nvme0: I/O 12 QID 3 timeout, completion polled
nvme nvme0: failed to set APST feature (2)
blk_update_request: I/O error, dev fd0, sector 0 op 0x0:(READ) flags 0x0
I/O error, dev loop12, sector 0 op 0x0:(READ) flags 0x80700
critical medium error, dev sr0, sector 64 op 0x0:(READ) flags 0x80700
Buffer I/O error on dev sr0, logical block 0, async page read
critical target error, dev sda, sector 2048 op 0x9:(WRITE_ZEROES) flags 0x800
EXT4-fs (md0): re-mounted. Opts: errors=remount-ro
EXT4-fs error (device loop3): ext4_lookup:1855: inode #2: comm ls: deleted inode referenced: 12
XFS (sdb): Metadata I/O Error (0x4) detected at xfs_fs_goingdown+0x5a/0xf8 [xfs].  Shutting down filesystem.
python[4242]: segfault at 0 ip 00007f1c sp 00007ffc error 4 in libnccl.so.2[7f1c+a000]
traps: python[4242] general protection fault ip:7f1c sp:7ffc error:0 in libc.so.6[7f1c+195000]
ioapic: probe of 0000:00:05.4 failed with error -22
md/raid10:md1: active with 12 out of 12 devices
CPU3: Package temperature above threshold, cpu clock throttled (total events = 12)
nvme0n1: I/O Cmd(0x8) @ LBA 0, 8 blocks, I/O Error (sct 0x0 / sc 0x2) DNR
sr 1:0:0:0: rejecting I/O to offline device
libceph: osd7 down
net_ratelimit: 3120 callbacks suppressed
python: potentially unexpected fatal signal 6.
NVRM: nvAssertFailedNoLog: Assertion failed: (status == NV_OK) || (status == NV_ERR_RESET_REQUIRED) @ rs.c:8
nvidia-peermem nv_get_p2p_free_callback:127 ERROR detected invalid context, skipping further processing
""".strip().splitlines()
