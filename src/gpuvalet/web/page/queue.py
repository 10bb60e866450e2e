"""Jobs, services and findings."""

import time
from collections.abc import Sequence

from gpuvalet.model.finding import Finding
from gpuvalet.model.job import BATCH, QUEUED, RUNNING
from gpuvalet.model.overview import Overview
from gpuvalet.model.records import Record
from gpuvalet.model.units import format_duration, format_exact_duration, format_memory
from gpuvalet.views import services as service_words
from gpuvalet.views.job_list import JobList
from gpuvalet.views.times import clock
from gpuvalet.web.page.markup import Child, Html, ask_button, empty, pill, prose, section, sentence, table, tag
from gpuvalet.web.visitor import Person

MOST_JOBS = 200
NO_JOBS = "Nothing runs or waits. `gpu submit -- COMMAND` queues a job."
_HEADINGS = ("Job", "State", "User", "Command", "GPUs", "Time", "")


def jobs(listing: JobList, person: Person) -> Html:
    running = [job for job in listing.jobs if job["state"] == RUNNING]
    queued = [job for job in listing.jobs if job["state"] == QUEUED]
    queued.sort(key=lambda job: (job["expected_start"] or float("inf"), job["id"]))
    ended = sorted((job for job in listing.jobs if job["ended"]), key=lambda job: -job["ended"])
    shown = (running + queued)[:MOST_JOBS]
    left_out = len(running) + listing.queued - sum(1 + job["folded"] for job in shown)

    def rows(some: Sequence[Record]) -> Html:
        return table(_HEADINGS, ((f"job-{job['id']}", _cells(job, person)) for job in some), "jobs")

    return section(
        "queue",
        "Queue",
        rows(shown) if shown else empty(NO_JOBS),
        left_out > 0 and tag("p.soft", prose(f"And {left_out:,} more; `gpu jobs --all` lists them.")),
        ended and tag("details", tag("summary", f"Finished lately ({len(ended)})"), rows(ended), id="finished"),
        aside=bool(shown) and tag("span.soft", f"{len(running)} running · {listing.queued:,} waiting"),
    )


def _cells(job: Record, person: Person) -> list[Child]:
    name = f"g{job['group']}" if job["folded"] else str(job["id"])
    starts = job["expected_start"] and f"starts about {clock(job['expected_start'])}"
    note = "; ".join(filter(None, (starts, job["reason"] and job["reason"]["text"])))
    title = " ".join(filter(None, (job["name"], job["folded"] and f"({job['folded'] + 1:,} jobs)")))
    what = tag("p.command", title and tag("b", title, " "), tag("span.what", job["summary"], title=job["command"]))
    buttons: list[Child] = []
    if person.may_steer(job["user"]):
        if job["kind"] == BATCH and job["started"]:
            buttons.append(tag("button", "Log", type="button", data_log=job["id"], aria_label=f"Log of job {name}"))
        if not job["ended"]:
            buttons.append(ask_button("Cancel", "cancel", f"job {name}", job=name))
    return [
        name,
        pill(job["state"]),
        job["user"],
        [what, note and tag("p.note", prose(note))],
        _gpus(job),
        _time(job),
        buttons and tag("span.buttons", buttons),
    ]


def _gpus(job: Record) -> str:
    if job["gpus"]:
        return "GPU " + ", ".join(str(index) if mig is None else f"{index}:{mig}" for index, mig in job["gpus"])
    request = job["request"]
    if job["state"] != QUEUED or not request["gpus"]:
        return "none"
    return f"wants {request['gpus']}" + (f" × {format_memory(request['memory_mib'])}" if request["memory_mib"] else "")


def _time(job: Record) -> str:
    if job["state"] == QUEUED:
        return f"waited {format_duration(time.time() - job['submitted'])}"
    if not job["started"]:
        return ""
    took, limit_s = format_duration((job["ended"] or time.time()) - job["started"]), job["request"]["time_s"]
    return f"{took} of {format_exact_duration(limit_s)}" if limit_s and not job["ended"] else took


def services(overview: Overview, status: Record) -> Html:
    items = []
    for standing in overview.services:
        places = [
            (gpu, each) for gpu in status["gpus"] for each in gpu["processes"] if each["service"] == standing.name
        ]
        sizes = [each["memory_mib"] for _, each in places]
        facts = [f"priority {standing.service.priority}"]
        if places:
            cards = ", ".join(dict.fromkeys(str(gpu["index"]) for gpu, _ in places))
            facts.insert(0, f"{format_memory(None if None in sizes else sum(sizes))} on GPU {cards}")
        remark = f"it {service_words.whereabouts(standing)}" if standing.is_away else standing.problem
        body = tag("b", standing.name), pill(standing.shown_state), tag("span.note", " · ".join(facts))
        items.append(tag("li", tag("header", body), remark and tag("p.note", sentence(remark))))
    if not items:
        return section("services", "Services", empty("None is declared. `gpu service discover` finds them."))
    return section("services", "Services", tag("ul.panel.items", items))


def findings(found: Sequence[Finding] | None, problem: str | None) -> Html:
    """`found` is None while the machine is being watched."""

    def item(finding: Finding) -> Html:
        where = [finding.gpu is not None and f"GPU {finding.gpu}", finding.job and f"job {finding.job}"]
        heading = tag("b.finding", sentence(_title(finding.code)))
        return tag(
            "li",
            tag("header", heading, tag("span.soft", " · ".join(str(each) for each in where if each))),
            tag("p", prose(finding.evidence)),
            tag("p.note", prose(finding.advice)),
        )

    if found:
        return section("findings", "Findings", tag("ul.panel.items", map(item, found)))
    words = f"Not known: {problem}" if problem else "Watching the machine…" if found is None else "Nothing was found."
    return section("findings", "Findings", empty(words))


def _title(code: str) -> str:
    return " ".join(word.upper() if word in ("gpu", "cpu", "oom") else word for word in code.split("_"))
