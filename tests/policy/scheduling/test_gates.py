import pytest

from gpuvalet.model.job import CANCELLED, DONE, FAILED
from gpuvalet.policy.scheduling.gates import Gates
from tests.policy.builders import HOUR, NOW, job


def gated(not_before, *after):
    gates = Gates()
    gates.add(9, not_before, after)
    return gates


def test_a_gate_opens_when_all_that_it_comes_after_have_succeeded():
    gates = gated(None, job(1), job(2))
    assert (gates.due(NOW), gates.reason(9).text) == ([], "waiting for job 1 and 1 more to succeed")
    gates.note_end(job(1, state=DONE))
    assert (gates.due(NOW), gates.reason(9).text) == ([], "waiting for job 2 to succeed")
    gates.note_end(job(2, state=DONE))
    assert gates.due(NOW) == [(9, None)]


@pytest.mark.parametrize(("ending", "words"), [(FAILED, "failed"), (CANCELLED, "was cancelled")])
def test_one_failure_dooms_a_gate_at_once(ending, words):
    gates = gated(NOW + HOUR, job(1), job(2))
    gates.note_end(job(2, state=ending))
    assert [reason.text for _, reason in gates.due(NOW)] == [f"job 2, which it came after, {words}"]


def test_jobs_that_ended_before_the_gate_was_made_count():
    assert gated(None, job(1, state=DONE)).due(NOW) == [(9, None)]
    assert gated(None, job(1, state=FAILED)).due(NOW)[0][1].code == "dependency"


def test_a_gate_opens_at_its_time():
    gates = gated(NOW + HOUR)
    assert (gates.due(NOW), gates.next_alarm(), gates.reason(9).code) == ([], NOW + HOUR, "at")
    assert (gates.due(NOW + HOUR), gates.next_alarm()) == ([(9, None)], None)


def test_a_gate_with_a_time_and_a_job_needs_both():
    time_first, job_first = gated(NOW, job(1)), gated(NOW + HOUR, job(1))
    job_first.note_end(job(1, state=DONE))
    assert time_first.due(NOW) == job_first.due(NOW) == []


def test_an_open_gate_is_reported_until_it_is_forgotten():
    gates = gated(NOW)
    assert gates.due(NOW) == gates.due(NOW) == [(9, None)]
    gates.forget(9)
    assert (gates.due(NOW), gates.reason(9)) == ([], None)


def test_a_forgotten_gate_is_not_woken_by_its_time_or_its_job():
    gates = gated(NOW + HOUR, job(1))
    gates.forget(9)
    gates.note_end(job(1, state=FAILED))
    assert gates.due(NOW + HOUR) == []
