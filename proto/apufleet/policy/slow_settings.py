"""Settings that are known to slow a gfx1151, as the doctor and a note on a low speed word them."""

_LEVELS = {
    "low": "holds every clock at its lowest",
    "profile_min_sclk": "holds the GPU's clock at its lowest",
    "profile_min_mclk": "holds the memory clock at its lowest",
    "profile_standard": "holds the clocks at a fixed level below their peak, for profiling",
}
_PROFILES = ("low-power", "quiet", "cool")

LEVEL_FIX = (
    "Write auto to /sys/class/drm/cardN/device/power_dpm_force_performance_level. If it comes "
    "back, look for what sets it: a udev rule, TLP, LACT or a power-saver mode."
)
PROFILE_FIX = (
    "Unless that is what you want, run `powerprofilesctl set balanced`, or write balanced to "
    "/sys/firmware/acpi/platform_profile."
)
AMDVLK_FIX = (
    "Where llama.cpp runs, install Mesa's RADV, and remove AMDVLK or set AMD_VULKAN_ICD=RADV."
)


def of_level(level: str | None) -> str | None:
    """Say how a GPU's performance level slows it, if it does."""
    if level in _LEVELS:
        return f"the performance level is {level}, which {_LEVELS[level]}"
    return None


def of_profile(profile: str | None) -> str | None:
    """Say how an ACPI platform profile slows an APU, if it does."""
    if profile in _PROFILES:
        return f"the power profile is {profile}, which lowers the power that the GPU gets"
    return None


def of_amdvlk(version: str) -> str:
    return f"llama.cpp uses AMDVLK {version}, which can be far slower on prompts than RADV"
