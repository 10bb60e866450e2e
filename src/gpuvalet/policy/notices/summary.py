"""A report in a few lines, for a chat or a mail."""

from gpuvalet.model.report import Report
from gpuvalet.model.text import printable
from gpuvalet.model.units import format_duration, plural

_MOST = 3


def summary(report: Report, heading: str) -> str:
    watched = sum(gpu.watched_hours or 0 for gpu in report.gpus)
    if not watched:
        return f"{heading}: nothing was recorded."
    held, used, idle = (
        sum(getattr(gpu, name) or 0 for gpu in report.gpus) for name in ("held_hours", "used_hours", "idle_hours")
    )
    energy_kwh = sum(gpu.energy_kwh or 0 for gpu in report.gpus)
    lines = [
        f"{heading}: {held:,.1f} of {watched:,.1f} GPU-hours were held ({held / watched:.0%}), "
        f"{used:,.1f} used and {idle:,.1f} idle{f'; {energy_kwh:,.1f} kWh' if energy_kwh else ''}."
    ]
    if people := [f"{each.user} {each.gpu_hours:,.1f} h ({each.idle_gpu_hours:,.1f} idle)" for each in report.users]:
        others = f", and {len(people) - _MOST} more" if len(people) > _MOST else ""
        lines.append(f"People: {', '.join(people[:_MOST])}{others}.")
    if jobs := sum(each.jobs or 0 for each in report.users):
        failed = sum(each.failed_jobs or 0 for each in report.users)
        wait = format_duration(max(each.longest_wait_s or 0 for each in report.users))
        lines.append(f"{plural(jobs, 'job')}, {failed} failed; the longest wait was {wait}.")
    for service in sorted(report.services, key=lambda each: -each.down_hours)[:_MOST]:
        if service.down_hours:
            lines.append(f"Service {service.name} was down for {format_duration(service.down_hours * 3600)}.")
    for waste in report.wastes[:1]:
        whose = f" of {waste.user}" if waste.user else ""
        lines.append(f"Largest waste: {waste.idle_gpu_hours:,.1f} idle GPU-hours, {(waste.what or '?')[:60]}{whose}.")
    return "\n".join(map(printable, [*lines, *report.notes[:2]]))
