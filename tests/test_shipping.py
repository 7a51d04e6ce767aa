"""Merging, exporting and recording; the packaged database; the report."""

import getpass
import itertools
import json
import socket
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from helpers import cli, command, described, integers, store, work_items

import gemmgen
from gemmgen.choice.catalogue import Catalogue
from gemmgen.choice.selector import select_dense
from gemmgen.codegen import GENERATOR_VERSION
from gemmgen.codegen.rules import refusals
from gemmgen.device.limits import Learned
from gemmgen.device.record import Device
from gemmgen.families.blocked import Blocked
from gemmgen.problem.formats import FLOAT32
from gemmgen.problem.shape_files import read_problems
from gemmgen.problem.shapes import Problem, Shape
from gemmgen.store.files import PACKAGED
from gemmgen.store.reader import read, read_trials
from gemmgen.store.records import Trial
from gemmgen.store.writer import Writer

CARD, OTHER = described("Card <script>alert(1)</script>"), described("Other")


def add_trials(path, device, *trials, work_items=None):
    with closing(Writer(path)) as writer:
        for trial in trials:
            writer.add_trial(device, Problem(Shape(256, 256, 256)), trial)
        writer.put_learned(device, "blocked", Learned(work_items))


def test_merging_is_repeatable_and_independent_of_order(tmp_path):
    sources = [tmp_path / f"{name}.db" for name in ("fast", "slow", "absent")]
    for pad, (path, seconds) in enumerate(zip(sources, (1.0, 3.0, None), strict=True)):
        store(path, CARD, f"blocked:pad={pad}", seconds=seconds)
        add_trials(path, CARD, Trial(Blocked(pad=pad), "search", "ok", 2.0), work_items=64 >> pad)
    store(sources[1], OTHER, "blocked:pad=7")
    for number, order in enumerate(itertools.permutations(sources)):
        merged = tmp_path / f"merged{number}.db"
        assert cli("db", "merge", *order, "--db", merged).exit_code == 0
        assert cli("db", "merge", order[0], merged, "--db", merged).exit_code == 0
        contents = read(merged)
        assert sorted((x.profile.pad, x.seconds) for x in contents.winners) == [(0, 1), (7, 1)]
        assert list(contents.learned.values()) == [Learned(16)]
        assert len(read_trials(merged)) == 3


def test_a_bad_source_stops_a_merge_before_it_starts(tmp_path, db):
    store(good := tmp_path / "good.db", CARD, "blocked:pad=2")
    assert "no profile database" in cli("db", "merge", good, tmp_path / "x", "--db", db).stderr
    assert not db.exists()


def test_an_export_holds_winners_and_nothing_of_this_machine(tmp_path, db):
    winner = store(db, CARD, "blocked:pad=2")
    store(db, OTHER, "blocked:pad=3")
    private = [str(tmp_path), f"@{socket.gethostname()}", f"/home/{getpass.getuser()}"]
    add_trials(db, CARD, Trial(Blocked(), "search", "build failed", detail=" ".join(private)))
    out = tmp_path / "shipped" / "app.db"
    assert cli("db", "export", out, "--device", "card", "--db", db).exit_code == 0
    assert read(out).winners == [winner]
    assert list(out.parent.iterdir()) == [out]
    assert not any(text.encode() in out.read_bytes() for text in private)
    assert "holds trials" in cli("db", "export", db, "--db", out).stderr
    assert read_trials(db)


def test_record_writes_what_tune_reads(tmp_path):
    path, a = tmp_path / "shapes.csv", integers(3, 20, 30)
    x = gemmgen.to_device(a[0])
    plan = gemmgen.plan(x, x.T, out := gemmgen.matmul(x, x.T))
    plan(x, x.T, out)
    with pytest.raises(KeyError), gemmgen.record(path):
        for _ in range(2):
            plan(x, x.T, out)
        gemmgen.matmul(a, a.mT.copy(), precision="fma")
        raise KeyError
    gemmgen.matmul(a[0], np.ones(30, "f4"))
    assert list(map(str, read_problems(path, [FLOAT32], ["NN"], "full"))) == [
        "float32 fma 3:20x20x30 NN",
        "float32 20x20x30 NT",
    ]
    assert path.read_text().endswith(",2\n")


HEADER = "batch,m,n,k,layout,dtype,precision"


@pytest.mark.parametrize(
    "content",
    [
        "precious\n",
        f"{HEADER}\n1,2,3,4,NN,float32,full\n",
        f"{HEADER},calls,note\n1,2,3,4,NN,float32,full,1,mine\n",
        f"{HEADER},calls\n1,2,3,4,NN,f32,full,1\n",
        f"{HEADER},calls\n1,2,3,4,NN,float32,full,\n",
        f"{HEADER},calls\n1,2,3,4,NN,float32,full,1\n# Keep this one\n",
        f"{HEADER},calls\n1,2,3,4,NN,float32,full,1\n1,20,30,40,NN,float32,full,1\n",
    ],
)
def test_record_leaves_another_file_alone(tmp_path, content):
    (path := tmp_path / "notes.csv").write_text(content)
    with pytest.raises(gemmgen.GemmgenError, match="left as it is"), gemmgen.record(path):
        pass
    assert path.read_text() == content


def test_record_replaces_an_earlier_recording(tmp_path):
    path = tmp_path / "shapes.csv"
    for sides in ((8, 9), (), (7,)):
        with gemmgen.record(path):
            for side in sides:
                gemmgen.matmul(integers(side, side), integers(side, side))
    assert path.read_text() == f"{HEADER},calls\n1,7,7,7,NN,float32,full,1\n"


def test_every_packaged_row_parses_validates_and_renders():
    contents = read(PACKAGED)
    assert not contents.faults
    assert PACKAGED.stat().st_size < 10**6
    with closing(sqlite3.connect(f"file:{PACKAGED}?mode=ro", uri=True)) as connection:
        assert connection.execute("SELECT count(*) FROM winners").fetchone()[0] == len(
            contents.winners
        )
    for x in contents.winners:
        assert x.generator == GENERATOR_VERSION
        assert not refusals(x.profile, x.problem.kind, x.limits)
        assert x.measured == (x.device.name != "ATI RV710")
        assert x.measured or work_items(x.profile) <= 32
        catalogue = Catalogue(Device(None, x.device.name, x.device, x.limits, ""), [])
        assert "__kernel" in select_dense(catalogue, x.problem, forced=x.profile).schedule.source
    platforms = {x.device.platform for x in contents.winners}
    assert platforms == {"CUDA", "Intel OpenCL", "PoCL", ""}


def test_the_report_shows_a_search_and_keeps_foreign_text_as_text(tmp_path, db):
    store(db, CARD, "blocked:pad=2", seconds=0.001, default_seconds=0.004)
    timed = [
        Trial(replace(Blocked(), pad=i % 4, band=1 + i % 3), "search", "ok", 1.0 + i % 4)
        for i in range(24)
    ]
    add_trials(db, CARD, *timed, Trial(Blocked(), "search", "build failed", detail="</pre><img>"))
    out = tmp_path / "report.html"
    assert cli("report", out, "--db", db).exit_code == 0
    page = out.read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert "&lt;/pre&gt;&lt;img&gt;" in page
    assert not any(text in page for text in ("<script", "<img", "<link", "://"))
    assert "4.00x" in page
    assert "Gain over the default" in page
    assert '<td>pad<td class="number">100%' in page
    assert "left as it is" in cli("report", db, "--db", db).stderr


def test_tune_all_tunes_each_distinct_device_once(faulty, db):
    env = faulty() | {"POCL_DEVICES": "pthread pthread"}
    arguments = "tune", "--device", "all", "--shape", 16, "--budget", 2, "--json", "--db", db
    assert len(json.loads(command(*arguments, env=env).stdout)) == 1


def test_report_replaces_only_an_unchanged_report(tmp_path, db):
    store(db, CARD, "blocked:pad=2")
    out = tmp_path / "page.html"
    assert cli("report", out, "--db", db).exit_code == cli("report", out, "--db", db).exit_code == 0
    for text in (out.read_text() + "<p>My notes", '<meta name="keywords" content="gemmgen">'):
        out.write_text(text)
        assert "left as it is" in cli("report", out, "--db", db).stderr
        assert out.read_text() == text


def test_db_export_does_not_narrow_its_own_source(db):
    winners = [store(db, CARD, "blocked:pad=2"), store(db, OTHER, "blocked:pad=3")]
    assert "would lose" in cli("db", "export", db, "--device", "card", "--db", db).stderr
    assert read(db).winners == winners
