"""Slurm's settings under which a job that outgrows a hard memory cap would not be stopped and rerun."""

from feature_store.slurm.lending import number_in


def settings_against_caps(settings: dict[str, str]) -> list[str]:
    """Each is what to change, and why."""
    may_throttle = settings.get("CgroupPlugin") != "cgroup/v1" and number_in(settings, "AllowedRAMSpace", 100) > 100
    found = {
        "use task/cgroup with ConstrainRAMSpace=yes, or nothing holds a job to its cap": (
            "cgroup" not in settings.get("TaskPlugin", "") or settings.get("ConstrainRAMSpace") != "yes"
        ),
        "set ConstrainSwapSpace=yes and AllowedSwapSpace=0, or a job swaps": (
            settings.get("ConstrainSwapSpace") != "yes" or number_in(settings, "AllowedSwapSpace", 0) > 0
        ),
        "set AllowedRAMSpace=100, or cgroup v2 throttles a job": may_throttle,
        "remove OverMemoryKill, which ends a job as scancel does": (
            "overmemorykill" in settings.get("JobAcctGatherParams", "").lower()
        ),
        "remove VSizeFactor, which refuses a job address space": number_in(settings, "VSizeFactor", 0) > 0,
        "remove enable_stepmgr, which hides a failed step from the epilog": (
            "enable_stepmgr" in settings.get("SlurmctldParameters", "").lower()
        ),
    }
    return [change for change, is_needed in found.items() if is_needed]
