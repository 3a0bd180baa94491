"""The kinds of GPU incident, and how the kernel words each, in old releases and new."""

from typing import NamedTuple

from apufleet_agent.telemetry.kmsg import PCI


class Kind(NamedTuple):
    # For people, such as "ring timeout".
    words: str
    description: str
    # Matches the start of a line, after the driver's prefix, so a process name cannot match.
    # Lines that differ in the group `subject` are separate incidents.
    pattern: str
    # Seconds of quiet that end an incident. With 0, each line is one.
    gap: float
    # Matches the start of a line that has no prefix. The groups `pid` and `process` name a culprit.
    unprefixed: str = ""


OTHER = "other"
_KILLED = (
    r"Kill(ed)? process (?P<subject>(?P<pid>\d{1,9})) \((?P<process>(?s:.{0,60}?))\)(?= \w+[-: ]|$)"
)
_PREEMPTION = r"qcm fence wait loop timeout expired|[Tt]he cp might be in an unrecoverable state"
_DISPLAY = r"(\[\w+:\d+:[^\]]*\] )?((hw_done or )?flip_done|commit wait|vblank wait) timed out"

# From amdgpu_job.c, amdgpu_device.c, amdgpu_ring.c, amdgpu_ib.c, amdgpu_cs.c, gmc_v11_0.c,
# mes_v11_0.c, smu_cmn.c, kfd_device_queue_manager.c, kfd_process.c, drm_drv.c, drm_atomic_helper.c
# and oom_kill.c. Storms are rate-limited to a burst every 5 s, and a ring that stays hung is
# reported again every 2 to 60 s.
KINDS = {
    "ring_timeout": Kind(
        "ring timeout",
        "Work on one of the GPU's rings hung",
        r"ring (?P<subject>\S+ timeout, ((last )?signaled seq=\d+|but soft recovered))",
        70,
    ),
    "ring_reset": Kind(
        "ring reset", "The driver began to reset one ring", r"Starting \S+ ring reset", 0
    ),
    "ring_reset_failed": Kind(
        "failed ring reset", "Resetting one ring failed", r"Ring \S+ reset fail", 0
    ),
    "reset": Kind("GPU reset", "The driver began to reset the whole GPU", r"GPU reset begin", 0),
    "reset_failed": Kind(
        "failed GPU reset",
        "A reset of the GPU failed, or recovery is turned off",
        r"GPU (mode\d )?reset(\(\d+\))? failed|GPU reset end with ret = -?[1-9]|ASIC reset failed"
        r"|GPU Recovery Failed|GPU recovery disabled",
        70,
    ),
    "resume_failed": Kind(
        "failed resume",
        "The GPU did not come back from a suspend or a reset",
        r"resume of IP block <?\S+ failed|amdgpu_(device_ip_)?resume failed|PSP resume failed"
        r"|PM: (failed to (resume|restore|thaw)"
        r"|dpm_run_callback\(\): \w+_(resume|restore|thaw)\S* .{0,40}?returns -)",
        70,
    ),
    "init_failed": Kind(
        "failed start",
        "The driver could not bring the GPU up",
        r"Fatal error during GPU init|amdgpu_(device_ip_)?init failed"
        r"|hw_init of IP block <?\S+ failed|probe with driver amdgpu failed",
        70,
    ),
    "ring_test": Kind(
        "failed ring test",
        "A ring did not answer the driver's test",
        r"ring \S+ (ib )?test failed|IB test failed on |failed testing IB on |ib ring test failed",
        15,
    ),
    "vram_lost": Kind(
        "loss of GPU memory", "A reset lost the contents of GPU memory", r"VRAM is lost", 0
    ),
    # "device wedged, but ..." follows a good recovery.
    "wedged": Kind(
        "wedged GPU",
        "The GPU is unusable until it is recovered",
        r"device wedged(?!, but)|device lost from bus|pci_channel_io_perm_failure"
        r"|not ready \d+ms after .{0,30}giving up|Unable to change power state .{0,30}inaccessible",
        15,
    ),
    "page_fault": Kind(
        "page fault",
        "The GPU touched memory that it may not",
        r"\[(gfx|mm)hub\d*\] (\S+ )?page fault(.{0,60}?pasid:(?P<subject>\d+))?"
        r"|GPU fault detected|VM fault \(",
        15,
    ),
    "mes": Kind(
        "scheduler (MES) timeout",
        "The firmware that schedules queues (MES) stopped answering",
        r"MES(\(\d+\))? (failed to respon(d to|se) msg|ring buffer is full|might be in unrecov)"
        r"|failed to (remove hardware queue from|add hardware queue to) MES",
        120,
    ),
    "queue_preemption": Kind(
        "stuck compute queue",
        "A process's queues could not be evicted or restored",
        rf"{_PREEMPTION}|.{{0,50}}?[Qq]ueue preemption (time ?out|failed)"
        r"|[Uu]nmapping queues failed"
        r"|Failed to (evict|restore) (process queues|queues? )|Failed to suspend process"
        r"|(\w+: )?Failed to (quiesce|resume) KFD",
        120,
        _PREEMPTION,
    ),
    "smu": Kind(
        "power firmware (SMU) timeout",
        "The firmware that manages power (SMU) stopped answering",
        r"SMU: (I'm not done with your previous command|No response|response:0xFFFFFFFF)"
        r"|SMU is in hanged state|Msg issuing pre-check failed"
        r"|Failed to (export SMU metrics table|disable gfxoff)",
        30,
    ),
    "out_of_memory": Kind(
        "out of memory",
        "The host ran out of memory and killed a process, or the driver refused work for that",
        r"Not enough memory for command submission|Failed to process the buffer list -12\b"
        r"|amdgpu_vm_validate\w*\(\) failed|Couldn't update BO_VA \(-12\)",
        15,
        rf"Out of memory( \(\w+\))?: {_KILLED}",
    ),
    "memory_limit": Kind(
        "kill at a memory limit",
        "A process was killed at the memory limit of its container or service",
        "",
        15,
        rf"Memory cgroup out of memory: {_KILLED}",
    ),
    "submission_refused": Kind(
        "refusal of work",
        "The driver refused a process's work, as it does after a reset",
        r"Failed to (initialize parser|process the buffer list)|couldn't schedule ib on ring"
        r"|Error scheduling IBs",
        60,
    ),
    "display": Kind(
        "display hang",
        "The display stopped updating, or its firmware stopped answering",
        rf"{_DISPLAY}|(\w+: )?DMCUB error|Error (waiting for DMUB idle|queue?ing DMUB command)"
        r"|Waiting for fences timed out",
        70,
        # Other drivers do not name their pipes so.
        rf"\[drm:\w+ \[drm_kms_helper\]\] \*ERROR\* (?=\[CRTC:\d+:crtc-){_DISPLAY}",
    ),
    "thermal": Kind(
        "critical temperature",
        "The GPU passed its critical temperature",
        r"GPU over temperature range",
        15,
    ),
    "coredump": Kind(
        "core dump",
        "The driver saved a dump, which it keeps for five minutes",
        r"AMDGPU device coredump file has been created",
        0,
    ),
    "svm_mapping": Kind(
        "refused mapping",
        "Mapping host memory for the GPU exceeded the resident limit",
        r"SVM mapping failed",
        15,
    ),
    "killed_entity": Kind(
        "submission by a killed process",
        "Work came from a process that was already killed",
        r"Trying to push to a killed entity",
        15,
    ),
    OTHER: Kind("other driver error", "Any other error of the driver", "", 60),
}
# The kinds that leave the GPU unusable until it recovers.
NEED_RECOVERY = (
    *("reset_failed", "wedged", "resume_failed", "init_failed", "reset", "ring_timeout"),
    *("ring_test", "mes", "queue_preemption", "smu"),
)
# After these lines, the same trouble is a new incident however soon it comes.
ENDINGS = {
    r"GPU reset\(\d+\) succeeded": NEED_RECOVERY,
    # The driver has taken the GPU anew, or has let go of it, as when it is unplugged.
    rf"Initialized amdgpu .{{0,40}}?for (?P<driven>{PCI})": NEED_RECOVERY,
    r"finishing device": tuple(kind for kind in NEED_RECOVERY if kind != "init_failed"),
    r"GPU reset succeeded|ring \S+ timeout, but soft|device wedged, but"
    r"|Successful \S+ IP block soft reset": ("ring_timeout",),
    r"Ring \S+ reset succe": ("ring_timeout", "ring_test"),
    r"GPU reset begin": ("reset_failed",),
}
# The driver goes on without a ring for video, and tests its own KIQ in vain as it shuts down. Old
# kernels give only numbers, of which 0 is graphics.
MAIN_RING = r"(ring|on) (gfx|comp|sdma|mes|0\b)"
# By kind: the kind whose lines bring these with them, so that they are no incident of their own.
CONSEQUENCES = {"queue_preemption": "mes"}
UNRECOVERABLE = r"(MES|[Tt]he cp) might be in (an )?unrecoverable"
# The driver starts with these, at boot and on each resume, and then complains of what a board
# lacks: a ROM, an optional firmware, a display.
STARTING = (
    r"initializing kernel modesetting|amdgpu kernel modesetting enabled|Initialized amdgpu"
    r"|detected ip block|(PSP|SMU) is resum|PCIE GART of|MODE\d reset|ring \S+ uses VM inv eng"
)
# Lines that some kernels print as errors, and that say nothing is wrong or only lead up to more.
HARMLESS = (
    r"Freeing queue vital buffer|Dumping IP State|Check your /sys|device wedged, but"
    r"|GPU reset end with ret = 0|Runlist is getting oversubscribed|REG_WAIT timeout"
    r"|(?i:secure ?display)|RA[SP]: optional|SE \d+, SH per SE"
)
