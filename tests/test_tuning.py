import json
import math
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress

import numpy as np
import pytest
from helpers import GPU, cli, command, described, integers, store, work_items

import gemmgen
from gemmgen.choice.catalogue import Catalogue
from gemmgen.codegen.rules import refusals
from gemmgen.driver.worker import Worker
from gemmgen.families.blocked import Blocked
from gemmgen.problem.shapes import Problem, Shape
from gemmgen.store.reader import read
from gemmgen.tuning.bench import Bench
from gemmgen.tuning.budget import Budget
from gemmgen.tuning.search import Search


def trials(db):
    with closing(sqlite3.connect(f"file:{db}?mode=ro", uri=True)) as connection:
        query = "SELECT profile, source, m FROM trials WHERE outcome != 'refused' ORDER BY id"
        return connection.execute(query).fetchall()


def blocked_winners(db):
    """A faster family's earlier choice is stored beside them."""
    return [winner for winner in read(db).winners if winner.profile.family == "blocked"]


def start_tuner(db, shape, budget):
    arguments = f"tune --shape {shape} --family blocked --budget {budget} --db {db}".split()
    return subprocess.Popen(
        [sys.executable, "-m", "gemmgen", *arguments], stderr=subprocess.PIPE, text=True
    )


def wait_for_trials(db, count):
    while True:
        with suppress(sqlite3.OperationalError):
            if len(trials(db)) >= count:
                return
        time.sleep(0.05)


def test_a_budget_is_shared_out_by_its_clock():
    now = 100.0
    budget = Budget(60, clock=lambda: now)
    now += 20
    share = budget.share(1 / 4)
    now += 12
    assert (budget.left, share.left, share.left_with_overtime, share.exhausted) == (
        28,
        -2,
        5,
        False,
    )
    now += 35
    assert budget.exhausted
    assert budget.share(1).left_with_overtime == pytest.approx(7)
    budget.extend(1)
    assert not budget.exhausted


def test_the_search_proposes_only_new_valid_profiles_and_improves():
    problem = Problem(Shape(1024, 1024, 1024))
    start = Catalogue(described("Card"), []).ranked_defaults(problem)[0]
    search = Search(Blocked, problem, GPU)

    def score(profile):
        return 1 + abs(profile.pad - 1) + abs(math.log2(profile.block_k / 32))

    scores = {start: score(start)}
    search.tell(start, score(start))
    for _ in range(80):
        profile = search.propose()
        assert profile not in scores
        assert not refusals(profile, problem.kind, GPU)
        scores[profile] = score(profile)
        search.tell(profile, scores[profile])
    assert min(scores.values()) == 1 < scores[start]


def test_tune_replaces_a_slow_winner_and_matmul_uses_the_new_one(db, device):
    crawl = "blocked:items_m=1,items_n=1,tile_m=1,tile_n=1,block_k=1,unroll_k=1,a_local=0,b_local=0"
    slow = store(db, device, crawl, shape="200x300x100", seconds=1e-9)  # From a faster machine.
    a, b = integers(200, 100), integers(100, 300)
    assert gemmgen.plan(a, b, db=db).profile == slow.profile
    (winner,) = gemmgen.tune(shapes=[(200, 300, 100)], family="blocked", budget=8, db=db)
    assert winner.measured
    assert winner.profile != slow.profile
    assert (str(slow.profile), "stored", 200) in trials(db)
    plan = gemmgen.plan(a, b, db=db)
    assert (plan.profile, plan.origin, plan.database) == (winner.profile, "device", db)
    assert np.array_equal(plan(a, b), a @ b)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_trials_outlive_a_kill_and_ctrl_c_and_are_not_repeated(db):
    with start_tuner(db, 48, 200) as tuner:
        wait_for_trials(db, 5)
        tuner.kill()
    assert not read(db).faults
    with closing(sqlite3.connect(db)) as connection:
        connection.execute("SELECT * FROM trials").fetchall()  # Rolls back any journal.
    first = trials(db)
    assert len(first) >= 5
    with start_tuner(db, 48, 200) as tuner:
        wait_for_trials(db, len(first) + 6)
        tuner.send_signal(signal.SIGINT)
        assert "the same command resumes" in tuner.communicate()[1]
        assert tuner.returncode == 130
    both = trials(db)
    assert both[: len(first)] == first
    searched = [profile for profile, source, _ in both if source == "search"]
    assert len(searched) == len(set(searched))
    assert len(blocked_winners(db)) == 1


def test_two_tuners_keep_both_their_results(db):
    with start_tuner(db, 32, 6) as first, start_tuner(db, 40, 6) as second:
        errors = [tuner.communicate()[1] for tuner in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0), errors
    assert sorted(winner.problem.shape.m for winner in blocked_winners(db)) == [32, 40]
    assert {m for *_, m in trials(db)} == {32, 40}


def test_an_absent_card_gets_an_unmeasured_starting_point(db):
    result = cli("tune", "--device", "RV710", "--shape", 256, "--db", db)
    assert "ATI RV710 is not attached" in result.stderr
    assert "unmeasured" in result.stdout
    (row,) = json.loads(cli("db", "list", "--db", db, "--json").stdout)
    assert (row["device"], row["measured"], row["seconds"]) == ("ATI RV710", False, None)
    assert work_items(gemmgen.Profile.parse(row["profile"])) <= 32


def test_a_long_list_of_shapes_is_read_only_as_far_as_the_budget_reaches(tmp_path, monkeypatch):
    path, made, check = tmp_path / "shapes.csv", [], Shape.__post_init__
    path.write_text("m,n,k\n" + "".join(f"{2 + i % 300},{2 + i // 300},8\n" for i in range(50_000)))
    monkeypatch.setattr(Shape, "__post_init__", lambda shape: (made.append(1), check(shape))[1])
    # A storage that cannot be opened ends the command just before its search would start.
    result = cli("tune", "--shapes", path, "--budget", 5, "--storage", "nosuchdb://")
    assert "cannot use the storage" in result.stderr
    assert "the first 1,000 problems" in result.stderr
    assert len(made) < 25_000


def test_the_next_family_is_tuned_when_the_first_stores_nothing(faulty, db):
    env = faulty(refuse="gemm_packed")
    result = command("tune", "--shape", 64, "--budget", 2, "--json", "--db", db, env=env)
    assert "Nothing was stored for float32 64x64x64 NN packed" in result.stderr
    (row,) = json.loads(result.stdout)
    assert (row["family"], row["measured"]) == ("blocked", True)


def test_tuning_a_slower_family_leaves_matmul_its_earlier_choice(db, device):
    if device.limits.kind != "cpu":
        pytest.skip("needs a device on which another family beats the blocked one")
    a = integers(384, 384)
    before = gemmgen.plan(a, a).profile
    result = cli("tune", "--shape", 384, "--family", "blocked", "--budget", 1, "--json", "--db", db)
    (row,) = json.loads(result.stdout)
    assert gemmgen.plan(a, a, db=db).profile == before
    assert str(gemmgen.plan(a, a, db=db, family="blocked").profile) == row["profile"]
    assert row["baseline"] == 'matmul(family="blocked")'
    assert row["seconds"] <= row["seconds_before"]


def test_noise_cannot_keep_the_earlier_choice_out_of_the_final(db, monkeypatch):
    a, seen = integers(40, 40), []
    before = gemmgen.plan(a, a).profile

    def noisy(worker, method, *arguments, timeout):
        """The earlier choice is disturbed the first time, and each other profile ever after."""
        if method is not Bench.measure:
            return None  # No kernel is built or run.
        first = arguments[0] not in seen
        seen.append(arguments[0])
        return (2e-3 if first else 1e-3) if arguments[0] == before else (1e-3 if first else 1.1e-3)

    monkeypatch.setattr(Worker, "call", noisy)
    monkeypatch.setattr(Worker, "start", lambda worker: None)
    result = cli("tune", "--shape", 40, "--budget", 1.5, "--db", db)
    assert len(set(seen)) > 1
    assert "1.00x  matmul before this run" in result.stdout
    assert [winner.profile for winner in read(db).winners] == [before]
