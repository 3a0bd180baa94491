"""Rules about settings that hold the GPU's clocks or power down."""

from apufleet.policy import slow_settings
from apufleet.v1.result_pb2 import VERDICT_WARN
from apufleet_agent.doctor.facts import Facts, Unknown
from apufleet_agent.doctor.rules import Table

RULES: Table[Facts] = Table()

# Owners trim the top clock a little to save heat, at almost no cost in speed.
_LOW_CAP = 0.7
# A power limit alone does not take a busy GPU this far down.
_LOW_CLOCK = 0.4


@RULES.rule(
    "performance-level",
    VERDICT_WARN,
    when="The performance level is `low`, `profile_standard` or `profile_min_*`, or is `manual` "
    f"with the clock capped under {_LOW_CAP * 100:.0f} % of its top, or busy under "
    f"{_LOW_CLOCK * 100:.0f} %",
    fix=slow_settings.LEVEL_FIX,
    source="https://www.mail-archive.com/amd-gfx@lists.freedesktop.org/msg20728.html",
)
def _performance_level(facts: Facts) -> str | None:
    sample, pci = facts.host.sample, facts.gpu.pci
    if pci in sample.asleep:
        return None
    if not (level := sample.performance_levels.get(pci)):
        raise Unknown("power_dpm_force_performance_level cannot be read")
    if level != "manual":
        return slow_settings.of_level(level)
    cap, top = facts.host.clock_caps.get(pci, (0, 0))
    top = facts.gpu.kfd.get("max_engine_clk_fcompute") or top
    if 0 < cap < top * _LOW_CAP:
        return f"the performance level is manual, with the clock capped at {cap} of {top} MHz"
    sensors = sample.sensors[pci]
    if (sensors.busy or 0) > 0.9 and 0 < (clock := (sensors.clock or 0) / 1e6) < top * _LOW_CLOCK:
        return f"the performance level is manual, and the GPU is busy at {clock:.0f} of {top} MHz"
    return None


@RULES.rule(
    "power-profile",
    VERDICT_WARN,
    when="On an APU, the ACPI platform profile is `low-power`, `quiet` or `cool`",
    fix=slow_settings.PROFILE_FIX,
    source="https://www.kernel.org/doc/Documentation/ABI/testing/sysfs-platform_profile",
)
def _power_profile(facts: Facts) -> str | None:
    platform = facts.host.sample.platform
    return slow_settings.of_profile(platform.profile) if facts.gpu.integrated and platform else None
