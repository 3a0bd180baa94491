"""What jobs need to know of how the agent is set up on this host."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from apufleet.v1.check_pb2 import Catalogue
from apufleet_agent.config import catalogue
from apufleet_agent.config.site_checks import SiteCheck, load_site_checks
from apufleet_agent.state_files import StateFile
from apufleet_checks.catalogue import CHECKS, TORCH, Check


@dataclass(frozen=True)
class Installation:
    # With no directory, nothing is remembered from job to job.
    state_dir: Path | None = None
    config: Path | None = None
    site_checks: tuple[SiteCheck, ...] = ()

    @classmethod
    def load(cls, config: tuple[Path, Mapping[str, Any]] | None, state_dir: Path) -> "Installation":
        if not config:
            return cls(state_dir)
        return cls(state_dir, config[0].absolute(), load_site_checks(*config))

    def catalogue(self) -> Catalogue:
        described = catalogue.describe()
        for site in self.site_checks:
            described.checks.append(catalogue.describe_check(site.check))
            for suite in described.suites:
                if suite.name in site.suites:
                    suite.checks.append(site.check.name)
        return described

    def check(self, name: str) -> Check:
        known = (*CHECKS, *(site.check for site in self.site_checks))
        return next(check for check in known if check.name == name)

    def code_of(self, check: str, provides: str = TORCH) -> dict[str, str]:
        """Return the check's module and, for a site's check, the source that the worker lacks."""
        for site in self.site_checks:
            if site.check.name == check:
                return {"module": site.check.module, "source": site.source}
        return {"module": self.check(check).module_for(provides)}

    def state_file(self, name: str) -> StateFile:
        return StateFile(self.state_dir and self.state_dir / name)


BARE = Installation()
