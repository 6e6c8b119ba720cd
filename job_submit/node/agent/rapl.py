"""The energy of a node's processors and memory, from RAPL."""

from pathlib import Path

from job_submit.node.agent.kernel_files import number, read


class Rapl:
    def __init__(self, powercap: Path = Path("/sys/class/powercap")) -> None:
        # The other zones are parts of a package, or the whole platform, and would be counted twice.
        zones = [
            each for each in powercap.glob("intel-rapl:*") if read(f"{each}/name").startswith((b"package", b"dram"))
        ]
        self._ranges_uj = {f"{zone}/energy_uj": number(f"{zone}/max_energy_range_uj") for zone in zones}
        self._last_uj: dict[str, int] = {}
        self._total_uj = 0

    def joules(self) -> float | None:
        """A running total. The counters wrap within minutes, so it is right only across frequent calls."""
        for path, range_uj in self._ranges_uj.items():
            if (now_uj := number(path)) is None or not range_uj:
                return None
            self._total_uj += (now_uj - self._last_uj.get(path, now_uj)) % range_uj
            self._last_uj[path] = now_uj
        return self._total_uj / 1e6 if self._ranges_uj else None
