import json
from dataclasses import replace

import pytest

from gpuvalet.model import records
from gpuvalet.model.job import RUNNING, Booking, Grant, Job, Request
from gpuvalet.model.overview import Overview
from gpuvalet.model.process_id import ProcessId
from gpuvalet.model.reason import Reason

GRANTS = (Grant(0, "GPU-a", name="Card", memory_mib=8192), Grant(1, "MIG-b", mig=2))
REQUEST = Request(gpus=2, gpu_ids=("0", "MIG-b"), memory_pct=12.5, time_s=90.0, after=(3, 4))
QUEUED_JOB = Job(7, 7, "owner", 1000, "python 学習.py", REQUEST, 100.0)
RUNNING_JOB = replace(
    QUEUED_JOB,
    state=RUNNING,
    reason=Reason("cancelled", "cancelled by owner", "Rerun it."),
    grants=GRANTS,
    keeper=ProcessId(10, 100, "boot"),
    leader=ProcessId(11, 101, "boot"),
    cgroups=("/sys/fs/cgroup/job",),
)
BOOKING = Booking(1, "owner", 1000, GRANTS, 100.0, 200.0)
VALUES = [
    (REQUEST, records.request_from),
    (QUEUED_JOB, records.job_from),
    (RUNNING_JOB, records.job_from),
    (BOOKING, records.booking_from),
    (Overview(), records.overview_from),
    (Overview((RUNNING_JOB,), 2, GRANTS, 8, (BOOKING,), ("3",), paused=True), records.overview_from),
]


@pytest.mark.parametrize(("value", "read"), VALUES)
def test_a_value_survives_json(value, read):
    assert read(json.loads(json.dumps(records.to_record(value)))) == value


@pytest.mark.parametrize(("value", "read"), VALUES)
def test_keys_from_a_later_release_are_ignored_at_every_depth(value, read):
    record = json.loads(json.dumps(records.to_record(value)), object_hook=lambda known: known | {"novel": 1})
    assert read(record) == value


def test_keys_that_an_earlier_release_lacks_get_their_defaults():
    assert records.request_from({"gpus": 2}) == Request(gpus=2)


def test_the_details_of_a_job_survive_json():
    details = records.job_details_from(json.loads(json.dumps(records.job_details(RUNNING_JOB))))
    restored = replace(QUEUED_JOB, state=RUNNING, **details)
    assert restored == RUNNING_JOB and restored.keeper.pid == 10
