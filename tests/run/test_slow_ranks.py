import numpy as np
import pytest

from mfu_audit.render.run.history import history_text
from mfu_audit.run.history import build_history
from tests.run.logs import Job, codes


def noisy_steps(job, count, rng, noise=0.02, slow=None):
    for _ in range(count):
        busy = rng.lognormal(0, noise, job.ranks) * [(slow or {}).get(rank, 1) for rank in range(job.ranks)]
        job.steps(1, busy.max() + 0.05, busy=busy.tolist())
    return job


@pytest.mark.parametrize("ranks", [2, 3, 16])
@pytest.mark.parametrize("healthy_steps", [0, 70])
@pytest.mark.parametrize("seed", range(3))
def test_a_rank_20_percent_slower_is_named_within_20_steps(tmp_path, ranks, healthy_steps, seed):
    rng = np.random.default_rng(seed)
    noisy_steps(noisy_steps(Job(tmp_path, ranks), healthy_steps, rng), 20, rng, slow={1: 1.2}).write()
    (slow,) = build_history(tmp_path).slow_ranks
    assert (slow.rank, slow.slowdown) == (1, pytest.approx(0.2, abs=0.04))
    assert abs(slow.first_step - healthy_steps - 1) <= 1 and slow.from_start == (healthy_steps == 0)


@pytest.mark.parametrize(("ranks", "noise"), [(2, 0.02), (2, 0.3), (8, 0.1), (32, 0.2)])
def test_ten_healthy_runs_raise_no_alarm(tmp_path, ranks, noise):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        job = Job(tmp_path / str(seed), ranks)
        for _ in range(20):
            noisy_steps(job, 9, rng, noise).steps(1, norms=rng.lognormal(0, 0.4, ranks))
        history = build_history(job.finish().folder)
        assert (history.slow_ranks, history.corruption_suspects, history.pauses) == ((), (), None)


def test_a_slow_rank_is_still_found_where_steps_vary_a_lot(tmp_path):
    noisy_steps(Job(tmp_path, 8), 600, np.random.default_rng(0), noise=0.2, slow={5: 1.5}).finish()
    assert [slow.rank for slow in build_history(tmp_path).slow_ranks] == [5]


def test_a_rank_that_is_always_slow_costs_the_ledger_its_lag(tmp_path):
    Job(tmp_path).steps(101, 1.25, busy=[1.0, 1.2]).finish()
    history = build_history(tmp_path)
    assert (history.normal_step_s, history.ledger_s["slowed"]) == (1.05, pytest.approx(20))


def test_ranks_that_take_turns_are_each_named_for_their_own_stretch(tmp_path):
    Job(tmp_path).steps(10).steps(50, busy=[1.3, 0.9]).steps(50, busy=[0.9, 1.2]).steps(30).finish()
    found = [(slow.rank, slow.first_step, slow.last_step) for slow in build_history(tmp_path).slow_ranks]
    assert found == [(0, 11, 60), (1, 61, 110)]


def test_a_slow_host_is_followed_when_a_restart_renumbers_its_ranks(tmp_path):
    Job(tmp_path, 4, hosts=list("aabb")).steps(31, busy=[1, 1, 1.3, 1.3]).save(1).killed()
    Job(tmp_path, 4, hosts=list("bbaa"), at=200, resumed=31).steps(31, busy=[1.3, 1.3, 1, 1]).finish()
    (host,) = build_history(tmp_path).slow_hosts
    assert (host.host, host.ranks, host.attempts, host.steps) == ("b", (0, 1, 2, 3), (0, 1), 60)


@pytest.mark.parametrize("rotating", [True, False])
def test_pauses_that_rotate_suggest_garbage_collection_and_no_hardware(tmp_path, rotating):
    job = Job(tmp_path, 4)
    for turn in range(24):
        paused = turn % 4 if rotating else 0
        job.steps(2, 16.0, busy=[15.5] * 4).steps(
            1, 17.4, busy=[15.5 + 1.4 * (r == paused) for r in range(4)]
        )
    history = build_history(job.finish().folder)
    assert history.slow_ranks == ()
    assert (history.pauses.count, history.pauses.rotating) == (24, rotating)
    assert history.pauses.lag_s == pytest.approx(24 * 1.4)
    text = history_text(history)
    assert ("gc.collect() on all ranks" in text) == rotating and "hardware" not in text


def test_a_short_run_does_not_claim_that_no_rank_is_slow(tmp_path):
    history = build_history(Job(tmp_path).steps(8, busy=[1, 2]).finish().folder)
    assert "too-few-steps" in codes(history) and "slow rank" not in history_text(history)
