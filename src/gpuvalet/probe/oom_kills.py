def oom_kills() -> int:
    """How many processes the kernel has killed for want of RAM since it booted; 0 if it does not say."""
    try:
        with open("/proc/vmstat", "rb") as file:
            return int(file.read().partition(b"\noom_kill ")[2].partition(b"\n")[0])
    except (OSError, ValueError):
        return 0
