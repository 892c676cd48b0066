"""`schedule` is a pure function, so a table says all that it decides."""

import pytest
from support import W

import tensorkeep as tk
from tensorkeep._core.checkpoint import contents_of
from tensorkeep._core.concurrency import CALLERS_MEMORY, DISK, DISTANT, IN_ORDER, USER_CODE
from tensorkeep._core.tensor.transfer.jobs import Cutter, Job, JobGroup
from tensorkeep._core.tensor.transfer.pieces import SourceRange
from tensorkeep._core.tensor.transfer.schedule import (
    Conditions,
    runs_alone,
    schedule,
    should_prefetch,
)

LAZY = USER_CODE | IN_ORDER


def job(row=0, needs=0, pieces=1):
    return Job(0, 1, [SourceRange(row, row + 1, 0, 1, None, 0)] * pieces, needs)


def singly(*numbers):
    return [[number] for number in numbers]


# Each job's row and needs; other facts; then the batches, threads, jobs in the caller and window.
TABLE = {
    "plain": ([(0, 0)] * 3, {}, singly(0, 1, 2), 2, [], None),
    "only writes": ([(0, 0)] * 2, {"only_writes": True}, singly(0, 1), 1, [], None),
    "a stream": ([(0, 0)] * 2, {"is_ordered": True}, singly(0, 1), 2, [], 4),
    "a few from a disk": ([(0, DISK)] * 15, {}, singly(*range(15)), 2, [], None),
    "more from a disk": ([(0, DISK)] * 16, {}, [[i, i + 1] for i in range(0, 16, 2)], 2, [], None),
    "many from a disk": (
        [(0, DISK)] * 80,
        {},
        [list(range(i, i + 8)) for i in range(0, 80, 8)],
        *(2, [], None),
    ),
    "a disk to a stream": ([(0, DISK)] * 16, {"is_ordered": True}, singly(*range(16)), 2, [], 4),
    "hashing": (
        [(0, DISK)] * 3 + [(1, DISK)] * 2 + [(2, DISK)],
        {"is_hashing": True},
        singly(0, 3, 1, 4, 5, 2),
        *(2, [], None),
    ),
    "hashing to a stream": (
        [(0, 0), (0, 0), (1, 0)],
        {"is_hashing": True, "is_ordered": True},
        singly(0, 1, 2),
        *(2, [], 4),
    ),
    "only functions": ([(0, LAZY), (1, LAZY)], {}, singly(0, 1), 1, [0, 1], 3),
    "functions of a store": ([(0, LAZY | DISTANT)] * 2, {}, singly(0, 1), 2, [0, 1], 4),
    "a function, an array and a file": (
        [(0, LAZY), (1, CALLERS_MEMORY), (2, DISK)],
        {},
        singly(0, 1, 2),
        *(2, [0, 1], 4),
    ),
    "a concurrent function": ([(0, USER_CODE), (1, CALLERS_MEMORY)], {}, singly(0, 1), 2, [], None),
    "a file object": ([(0, IN_ORDER), (1, CALLERS_MEMORY)], {}, singly(0, 1), 2, [0], 4),
    "a session": ([(0, USER_CODE)] * 2, {"in_session": True}, singly(0, 1), 1, [0, 1], 3),
}


@pytest.mark.parametrize("case", TABLE)
def test_the_schedule_on_two_threads(case):
    given, facts, *expected = TABLE[case]
    jobs, needs = [job(*own) for own in given], 0
    for _, own in given:
        needs |= own
    conditions = Conditions(needs, **{k: v for k, v in facts.items() if k in Conditions._fields})
    rest = {k: v for k, v in facts.items() if k not in Conditions._fields}
    batches, threads, in_caller, ahead = schedule(jobs, conditions, 2, **rest)
    numbered = [list(map(jobs.index, batch)) for batch in batches]
    assert [numbered, threads, sorted(map(jobs.index, in_caller)), ahead] == expected


@pytest.mark.parametrize(
    ("work", "is_ordered", "expected"),
    [
        (job(needs=LAZY), True, False),
        (JobGroup(0, [], [], USER_CODE), False, False),
        (JobGroup(0, [], [], USER_CODE), True, True),
        (JobGroup(0, [], [], LAZY), False, True),
        (JobGroup(0, [], [(None, 0, 9)], 0), False, True),
    ],
)
def test_which_groups_run_alone(work, is_ordered, expected):
    assert runs_alone(work, Conditions(LAZY, is_ordered)) == expected


@pytest.mark.parametrize(
    ("pieces", "requests", "in_caller", "expected"),
    [
        (1, 0, True, False),
        (1, 1, False, False),
        (1, 1, True, True),
        (1, 2, False, True),
        (2, 1, False, True),
        (2, 2, False, True),
    ],
)
def test_which_jobs_are_prefetched(pieces, requests, in_caller, expected):
    assert should_prefetch(job(pieces=pieces), requests, in_caller) == expected


def test_small_computed_tensors_share_a_job():
    source = tk.open({str(i): W + i for i in range(9)}).cast("f2")
    assert len(Cutter(contents_of(source).table, True).jobs) == 1
