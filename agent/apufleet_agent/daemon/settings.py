"""What `apufleet-agent serve` was told."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from apufleet.names import Address
from apufleet.tokens import Secret
from apufleet_agent.config.installation import Installation
from apufleet_agent.config.runtimes import RuntimeConfig
from apufleet_agent.idleness.thresholds import Thresholds
from apufleet_agent.service_probes.polling import Services


@dataclass(frozen=True)
class Access:
    insecure: bool = False
    join_token: Secret | None = None
    # From --ca, in PEM.
    roots: bytes | None = None


@dataclass(frozen=True)
class Settings:
    name: str
    labels: Mapping[str, str]
    collectors: Sequence[Address]
    access: Access
    # For /metrics.
    listen: Address | None
    state_dir: Path
    root: Path
    runtimes: Mapping[str, RuntimeConfig]
    installation: Installation
    limits: Thresholds
    services: Services
    # Reads the config file again, or raises InvalidInput.
    reread_runtimes: Callable[[], Mapping[str, RuntimeConfig]]
    # Whether the workers of unattended jobs stand behind other work.
    low_priority: bool = True
