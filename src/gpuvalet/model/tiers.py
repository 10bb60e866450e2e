"""Interactive and batch work: the `[interactive]`, `[batch]` and `[shares]` tables."""

from dataclasses import dataclass

Memory = tuple[int | None, float | None]  # MiB or percent


@dataclass(frozen=True)
class Tiers:
    kernel_memory: Memory = (None, 25.0)
    kernel_threads: int | None = None
    kernel_gpus: tuple[str, ...] = ()
    kernels_a_person: int | None = None
    compute_s: float | None = None  # the longest continuous GPU computation of a kernel
    idle_s: float | None = None  # after which a kernel gives its memory back
    warning_s: float = 120.0  # before either of those
    stops_kernels: bool = True

    batch_memory: Memory = (None, None)
    batch_cpus: int | None = None
    batch_time_s: float | None = None
    batch_most_s: float | None = None
    batch_reserve: Memory = (None, None)  # of each GPU, which kernels leave alone
    longer: str | None = None  # the admin's advice for what exceeds a time limit

    stops_over_share: bool = False
    over_share_grace_s: float = 60.0

    @property
    def has_kernel_rules(self) -> bool:
        rules = self.kernel_threads, self.kernel_gpus, self.kernels_a_person, self.compute_s, self.idle_s
        return any(rules) or self.kernel_memory != Tiers.kernel_memory
