"""The bookings of seven days, with a row for each GPU, in the machine's time."""

import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, datetime, timedelta

from gpuvalet.model.job import Booking
from gpuvalet.model.units import format_duration, listed
from gpuvalet.views.times import clock
from gpuvalet.web.page.markup import Child, Html, ask_button, colours_for, empty, joined, section, table, tag
from gpuvalet.web.visitor import Person

DAYS = 7
MOST_WEEKS = 520
MOST_LISTED = 200


def bookings(booked: Sequence[Booking], gpus: Sequence[int], person: Person, week: int, now: float) -> Html:
    booked = sorted(booked, key=lambda each: (each.start, each.id))
    days = [date.fromtimestamp(now) + timedelta(days=DAYS * week + at) for at in range(DAYS)]
    gpus = sorted({*gpus, *(grant.index for each in booked for grant in each.grants)})
    colours = colours_for(each.user for each in booked)
    head = tag("tr", tag("td"), (tag("th", f"{day:%a} ", tag("b", f"{day:%b} {day.day}"), scope="col") for day in days))
    rows = (
        tag("tr", tag("th", f"GPU {gpu}", scope="row"), (_cell(booked, gpu, day, colours, person, now) for day in days))
        for gpu in gpus
    )
    tools = tag(
        "span.tools",
        week > 0 and tag("a.button", "Earlier", href=f"#bookings?week={week - 1}", id="earlier"),
        week < MOST_WEEKS and tag("a.button", "Later", href=f"#bookings?week={week + 1}", id="later"),
        ask_button("Book GPUs", "book" if person.name else "sign-in", "", "primary"),
    )
    grid = tag("table.calendar", tag("thead", head), tag("tbody", rows))
    return joined(
        section(
            "calendar",
            "Bookings",
            tag("div.panel.scrolls", grid, tabindex=0, role="group", aria_label="Calendar"),
            tag("p.soft", f"Times are the machine's ({time.strftime('%Z')}). The queue keeps others off a booked GPU."),
            aside=tools,
        ),
        section("booked", "Coming up", _list(booked, person, now)),
    )


def pieces(booked: Sequence[Booking], gpu: int, day: date) -> Iterator[tuple[Booking, str]]:
    """Each booking of that GPU on that day, with its hours. Not every day has 24."""
    begins, ends = (datetime.combine(day + timedelta(days=at), datetime.min.time()).timestamp() for at in (0, 1))
    for each in booked:
        if each.start < ends and each.end > begins and any(grant.index == gpu for grant in each.grants):
            first, last = (time.strftime("%H:%M", time.localtime(moment)) for moment in (each.start, each.end))
            if each.start <= begins:
                yield each, "all day" if each.end >= ends else f"until {last}"
            else:
                yield each, f"from {first}" if each.end >= ends else f"{first}\N{EN DASH}{last}"


def _cell(
    booked: Sequence[Booking], gpu: int, day: date, colours: Mapping[str, str], person: Person, now: float
) -> Html:
    is_today = day == date.fromtimestamp(now)
    slots = [
        tag(f"p.slot.{colours[each.user]}", tag("b", each.user), tag("span", hours))
        for each, hours in pieces(booked, gpu, day)
    ]
    when = "" if is_today else f"{day}T09:00"
    add = person.name and ask_button("+", "book", f"Book GPU {gpu} on {day:%A}", "add", gpu_ids=gpu, at=when)
    return tag("td.today" if is_today else "td", slots, add)


def _list(booked: Sequence[Booking], person: Person, now: float) -> Child:
    def cells(each: Booking) -> list[Child]:
        span = f"{'now' if each.start <= now else clock(each.start)} until {clock(each.end)}"
        button = person.may_steer(each.user) and ask_button("Cancel", "unbook", f"booking {each.id}", booking=each.id)
        gpus = listed(grant.label for grant in each.grants)
        return [each.id, each.user, gpus, span, format_duration(each.end - each.start), button]

    if not booked:
        return empty("Nothing is booked.")
    rows = ((f"booking-{each.id}", cells(each)) for each in booked[:MOST_LISTED])
    more = len(booked) > MOST_LISTED and empty(f"And {len(booked) - MOST_LISTED:,} more; `gpu book list` shows them.")
    return table(("Booking", "User", "GPUs", "When", "Length", ""), rows, "booked"), more
