"""The case `probe/host`, which is the same whatever is tested."""

from apufleet_checks.cases import Trial

# Above these shares of the GPU or of all cores, timings are noticeably disturbed.
_LOADED_GPU = 0.2
_LOADED_CPU = 0.5


def judge(trial: Trial) -> None:
    """Telemetry from just before the worker started, which the agent supplies."""
    host = trial.plan.host
    gpus = host.get("gpus", {})
    loads = []
    for pci, readings in gpus.items():
        for name, (value, unit) in readings.items():
            trial.measure(f"{name}@{pci}" if len(gpus) > 1 else name, value, unit)
        if (busy := readings.get("gpu_busy", [0])[0]) > _LOADED_GPU:
            loads.append(f"GPU {pci} reads {busy:.0%} busy")
    if (cpu := host.get("cpu_busy")) is not None:
        trial.measure("cpu_busy", cpu, "1")
        if cpu > _LOADED_CPU:
            loads.append(f"the CPU is {cpu:.0%} busy")
    if loads:
        trial.warnings.append(f"the host is loaded, so timings may be slow: {' and '.join(loads)}")
    if unread := [pci for pci, readings in gpus.items() if "gpu_busy" not in readings]:
        trial.warnings.append(
            f"the load of GPU {', '.join(unread)} cannot be read, so it is not known to be at "
            "rest; `apufleet-agent status` says which sensors are missing"
        )
    if not trial.warnings:
        trial.message = "at rest" if gpus else "no amdgpu telemetry on this host"
