import math

import numpy as np
import pytest

from mfu_audit.run.history import build_history
from tests.run.logs import Job, codes


def with_norms(job, faults=None, levels=None, samples=40):
    """Norms that fall as training goes on. `faults` maps a step to {rank: factor}."""
    rng = np.random.default_rng(0)
    for step in range(1, samples + 1):
        norms = rng.lognormal(0, 0.1, job.ranks) * (levels or 1) * 5 / math.sqrt(step)
        for rank, factor in (faults or {}).get(step, {}).items():
            norms[rank] *= factor
        job.steps(1, norms=norms)
    return job


def history_of(job):
    return build_history(job.finish().folder)


def named(history):
    return [suspect.ranks for suspect in history.corruption_suspects]


def test_steady_unequal_norms_raise_nothing(tmp_path):
    history = history_of(with_norms(Job(tmp_path, 4), levels=[1, 0.02, 3, 60]))
    assert named(history) == [] and codes(history) == {"no-checkpoints"}


@pytest.mark.parametrize("factors", [[50, 40, 3000, 60], [math.nan] * 4])
def test_a_spike_on_every_rank_blames_no_device(tmp_path, factors):
    history = history_of(
        with_norms(Job(tmp_path, 4), {step: dict(enumerate(factors)) for step in (9, 20, 31)})
    )
    assert named(history) == [] and "shared-spikes" in codes(history)


@pytest.mark.parametrize("ranks", [2, 8])
def test_repeated_spikes_on_one_rank_name_it(tmp_path, ranks):
    (suspect,) = history_of(
        with_norms(Job(tmp_path, ranks), {s: {1: 30} for s in (9, 20, 31)})
    ).corruption_suspects
    assert (suspect.ranks, suspect.host, suspect.steps, suspect.spikes) == ((1,), "node0", (9, 20, 31), 3)


def test_identical_norms_cannot_locate_a_fault(tmp_path):
    history = history_of(
        Job(tmp_path).steps(9, norms=[2, 2]).steps(1, norms=[900, 900]).steps(9, norms=[2, 2])
    )
    assert named(history) == [] and "identical-norms" in codes(history)


def test_the_rank_whose_nan_came_first_is_named(tmp_path):
    faults = {30: {2: math.nan}} | {step: dict.fromkeys(range(4), math.nan) for step in range(31, 41)}
    (suspect,) = history_of(with_norms(Job(tmp_path, 4), faults)).corruption_suspects
    assert (suspect.ranks, suspect.not_finite, suspect.steps, suspect.largest_ratio) == ((2,), 1, (30,), None)


@pytest.mark.parametrize(("factor", "expected"), [(20, []), (1e4, [(1,)]), (1e40, [(1,)])])
def test_one_spike_is_enough_only_when_it_is_extreme(tmp_path, factor, expected):
    history = history_of(with_norms(Job(tmp_path), {15: {1: factor}}))
    assert named(history) == expected and ("scattered-spikes" in codes(history)) == (not expected)


@pytest.mark.parametrize(("first", "factor"), [(4, 50), (1, 1e5)])
def test_a_fault_that_lasts_is_not_taken_for_the_ranks_norm(tmp_path, first, factor):
    assert named(history_of(with_norms(Job(tmp_path), {s: {0: factor} for s in range(first, 41)}))) == [(0,)]


def test_bad_batches_on_many_ranks_blame_nobody_and_hide_no_culprit(tmp_path):
    scattered = {2 * turn + 2: {turn % 8: 30} for turn in range(10)}
    assert named(history_of(with_norms(Job(tmp_path / "a", 8), scattered))) == []
    culprit = {step: {3: 30} for step in range(21, 41, 2)}
    assert named(history_of(with_norms(Job(tmp_path / "b", 8), scattered | culprit))) == [(3,)]


def test_a_peer_with_a_tiny_norm_does_not_make_the_other_a_suspect(tmp_path):
    assert named(history_of(with_norms(Job(tmp_path), {9: {0: 1e-6}, 20: {0: 0}, 30: {0: 1e-4}}))) == []


def test_spikes_follow_a_host_through_a_restart(tmp_path):
    with_norms(Job(tmp_path, 4, hosts=list("aabb")), {9: {3: 30}}).save(1).killed()
    second = with_norms(Job(tmp_path, 4, hosts=list("bbaa"), at=200, resumed=40), {9: {0: 30}})
    (suspect,) = history_of(second).corruption_suspects
    assert (suspect.host, suspect.ranks, suspect.steps) == ("b", (0, 3), (9, 49))


def test_overflow_under_a_loss_scaler_is_no_corruption(tmp_path):
    job = with_norms(Job(tmp_path), {9: {1: math.inf}})
    for lines in job.lines:
        lines[-1]["loss_scaled"] = True
    history = history_of(job)
    assert named(history) == [] and "loss-scaling" in codes(history)
