"""The GPUs of one host, drawn from its status document alone, so that it may come from anywhere."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from gpuvalet.model.records import Record
from gpuvalet.model.units import format_duration, format_memory, listed, plural
from gpuvalet.policy.diagnosis.hardware import HOT_C
from gpuvalet.policy.occupancy import BUSY, FREE, IDLE, RESERVED, UNKNOWN
from gpuvalet.web.page.markup import Child, Html, colours_for, joined, notice, pill, sentence, tag

MOST_SHOWN = 3  # processes on a card; the rest are folded
_WORTH_TELLING_MIB = 512
Buttons = Callable[[Record], Child]  # for a process


def host(status: Record, number: int, buttons: Buttons = lambda _: None) -> Html:
    gpus = status.get("gpus") or []
    colours = colours_for(_holder(each) for gpu in gpus for each in gpu["processes"])
    cards = (_card(gpu, f"gpu-{number}-{gpu['index']}", colours, buttons) for gpu in gpus)
    return tag(
        "section.host",
        tag(
            "header",
            tag("h2.headline", number > 0 and f"{status['host']}: ", headline(status)),
            tag("p.soft", " · ".join(_about(status))),
        ),
        status.get("error") and notice(status["error"], "error"),
        len(gpus) > 2 and tag("ul.glance.many" if len(gpus) > 4 else "ul.glance", map(_tile, gpus), aria_hidden="true"),
        tag("div.cards", cards),
        id=f"host-{number}",
    )


def headline(status: Record) -> str:
    devices = status.get("gpus") or ()
    if not devices:
        return "The GPUs cannot be read"
    free = sum(each["state"] == FREE for each in devices)
    if len(devices) == 1:
        return f"The GPU is {devices[0]['state']}"
    if not free and (parts := sum(part["state"] == FREE for gpu in devices for part in gpu.get("mig") or ())):
        return f"{plural(parts, 'MIG instance')} {'is' if parts == 1 else 'are'} free"
    if free == len(devices):
        return "Both GPUs are free" if free == 2 else f"All {free} GPUs are free"
    return f"{free} of {len(devices)} GPUs {'is' if free == 1 else 'are'} free" if free else "No GPU is free"


def _about(status: Record) -> Iterator[str]:
    states = Counter(gpu["state"] for gpu in status.get("gpus") or ())
    if status.get("source") == "simulated":
        yield "SIMULATED GPUs"
    elif status.get("host") and "via" not in status:  # another machine's name is in its headline
        yield status["host"]
    yield from (f"{states[state]} {state}" for state in (BUSY, IDLE, RESERVED, UNKNOWN) if states[state])
    if waiting := status.get("waiting_jobs"):
        yield f"{plural(waiting, 'job')} waiting"
    if status.get("driver"):
        yield f"driver {status['driver']}"


def _tile(gpu: Record) -> Html:
    """For a screen that cannot show every card at once."""
    shares = _shares(each for each in gpu["processes"] if each.get("type") != "graphics")
    who = ", ".join(name.removeprefix("service ") for name, _ in shares) if gpu["state"] in (BUSY, IDLE) else ""
    if gpu["state"] == RESERVED and gpu.get("booked_by"):
        who = f"for {gpu['booked_by']}"
    return tag("li", tag("b", gpu["index"]), tag("span", who or gpu["state"]), data_state=gpu["state"])


def _card(gpu: Record, key: str, colours: Mapping[str, str], buttons: Buttons) -> Html:
    processes = sorted(gpu["processes"], key=lambda each: (-(each["memory_mib"] or 0), each["pid"]))
    rows = [_process(each, key, colours, buttons) for each in processes]
    rest = rows[MOST_SHOWN:]
    name = (gpu["name"] or "").removeprefix("NVIDIA ").removeprefix("GeForce ")
    is_readable = gpu["memory_used_mib"] is not None or gpu["utilization_pct"] is not None
    return tag(
        "article.card",
        tag("header", tag("h3", f"GPU {gpu['index']}"), tag("span.model", name), pill(gpu["state"])),
        is_readable and [_memory(gpu, processes, colours), _readings(gpu)],
        gpu["error"] and tag("p.problem", sentence(gpu["error"])),
        [_instance(each) for each in gpu.get("mig") or ()],
        rows and tag("ul.processes", rows[:MOST_SHOWN]),
        rest and tag("details", tag("summary", f"{len(rest)} more"), tag("ul.processes", rest), id=f"{key}-rest"),
        (tag("p.remark", remark) for remark in _remarks(gpu)),
        id=key,
        data_state=gpu["state"],
    )


def _memory(gpu: Record, processes: list[Record], colours: Mapping[str, str]) -> Html:
    used, total = gpu["memory_used_mib"], gpu["memory_total_mib"]
    parts, start = [], 0.0
    if total and used is not None:
        parts.append(tag("rect.other", width=f"{100 * used / total:.1f}%", height="100%"))
        for name, mib in _shares(processes):
            width = 100 * mib / total
            parts.append(tag(f"rect.{colours[name]}", x=f"{start:.1f}%", width=f"{width:.1f}%", height="100%"))
            start += width
    figures = tag("span", tag("b", format_memory(used) if used != 0 else "0"), f" of {format_memory(total)}")
    left = tag("span", f"{format_memory(gpu['memory_free_mib'])} free")
    return joined(tag("svg.bar", parts, aria_hidden="true"), tag("p.memory", figures, left))


def _readings(gpu: Record) -> Html:
    def reading(label: str, key: str, unit: str, *, is_hot: bool = False) -> Html:
        figure = "?" if gpu[key] is None else f"{gpu[key]:.0f}{unit}"
        return tag("div", tag("dt", label), tag("dd.hot" if is_hot else "dd", figure))

    return tag(
        "dl.readings",
        reading("Load", "utilization_pct", "%"),
        reading("Temp", "temperature_c", " °C", is_hot=(gpu["temperature_c"] or 0) > HOT_C),
        reading("Power", "power_w", " W"),
    )


def _instance(part: Record) -> Html:
    memory = f"{format_memory(part['memory_used_mib'])} of {format_memory(part['memory_total_mib'])}"
    return tag("p.instance", tag("b", f"MIG {part['index']}"), tag("span.soft", memory), pill(part["state"]))


def _process(process: Record, card: str, colours: Mapping[str, str], buttons: Buttons) -> Html:
    what = process["command"] or "not visible from here"
    if process["notebook"] and what.startswith("ipykernel"):  # the notebook is what such a process runs
        what = process["notebook"]
    facts = [
        process["job"] and f"job {process['job']}",
        f"PID {process['pid']}",
        process.get("mig") is not None and f"MIG {process['mig']}",
        not process["service"] and process["container"],
        process.get("type") == "graphics" and "graphics",
        process.get("age_s") is not None and format_duration(process["age_s"]),
    ]
    idle = (process["idle_s"] or 0) >= 1 and tag("span.idle", f"idle {format_duration(process['idle_s'])}")
    who = _holder(process)
    return tag(
        "li",
        tag(
            "p.who",
            tag(f"i.dot.{colours[who]}"),
            tag("b", who),
            idle,
            tag("span.size", format_memory(process["memory_mib"])),
        ),
        tag("p.what", what, title=what[:1000]),
        tag(
            "div.facts",
            tag("span", " · ".join(str(each) for each in facts if each)),
            tag("span.buttons", buttons(process)),
        ),
        id=f"{card}-{process['pid']}-{process.get('mig')}",
    )


def _holder(process: Record) -> str:
    return f"service {process['service']}" if process["service"] else process["user"] or "?"


def _shares(processes: Iterable[Record]) -> list[tuple[str, int]]:
    """The MiB of each holder, the largest first."""
    held = Counter[str]()
    for each in processes:
        held[_holder(each)] += each["memory_mib"] or 0
    return held.most_common()


def _remarks(gpu: Record) -> Iterator[str]:
    if gpu.get("booked_by"):
        yield f"Booked by {gpu['booked_by']}"
    if starting := [job for job in gpu.get("jobs", ()) if all(each["job"] != job for each in gpu["processes"])]:
        yield f"Given to {'job' if len(starting) == 1 else 'jobs'} {listed(map(str, starting))}"
    elif gpu["state"] == RESERVED and not gpu.get("booked_by"):
        yield "Kept for a waiting job or a returning service"
    if (gpu["unattributed_mib"] or 0) >= _WORTH_TELLING_MIB:
        yield f"{format_memory(gpu['unattributed_mib'])} belongs to no listed process"
    if gpu["state"] == FREE and not gpu["processes"]:
        yield "Nobody is on it"
