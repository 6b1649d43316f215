"""The functions, called from a fresh process, which hands plain local jobs to a child."""

import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from scorebeam.pipeline.api import child
from scorebeam.pipeline.settings.jobs import ScoreSettings
from tests.support import make_rows, scores_in, trees, write_parquet

PRELUDE = """
import logging, os, sys, warnings, psutil, pytest, scorebeam
from scorebeam.pipeline.api import child
from scorebeam.pipeline.settings.jobs import RunnerSettings
import jobs

def children():
    return [process.pid for process in psutil.Process().children()]
"""
JOBS = """
import logging, os, pathlib, time, warnings

class Awkward(Exception):
    def __init__(self, first, second):
        super().__init__(first)

def noisy(settings):
    logging.getLogger("wanted").info("%d rows", 3)
    logging.getLogger("unwanted").info("hush")
    warnings.warn("mind", FutureWarning)
    return {}

def surroundings(settings):
    return {"folder": os.getcwd(), "value": os.environ.get("VALUE"), "umask": os.umask(0o22)}

def failing(settings):
    return {}["absent"]

def awkward(settings):
    raise Awkward("odd", 2)

def dying(settings):
    os.kill(os.getpid(), 9)

def endless(settings):
    pathlib.Path("begun").touch()
    time.sleep(600)
"""


@pytest.fixture
def start(tmp_path):
    def start(script, **options):
        (tmp_path / "jobs.py").write_text(JOBS)
        (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(script))
        command = [sys.executable, "script.py", trees().path]
        return subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, **options)

    return start


def succeeds(process):
    assert (process.communicate(timeout=200)[1], process.returncode) == ("", 0)


def test_one_child_runs_every_job_and_leaves_the_caller_whole(start, tmp_path):
    rows = make_rows(200)
    write_parquet(tmp_path / "in.parquet", rows.append_column("label", [[0, 1] * 100]))
    script = """
        logging.getLogger("apache_beam").setLevel(logging.CRITICAL)
        job = dict(input="in.parquet", key="id")
        assert scorebeam.score(model=sys.argv[1], output="out", **job)["rows_written"] == 200
        (first,) = children()
        with pytest.raises(scorebeam.DataError, match="min_rows=") as failure:
            scorebeam.score(model=sys.argv[1], output="few", min_rows=201, **job)
        assert os.path.exists(failure.value.summary["report"])
        assert scorebeam.rejoin(predictions="out", output="joined", **job)["rows_written"] == 200
        assert scorebeam.evaluate(model=sys.argv[1], label="label", **job)["reports"][0].to_json()
        assert children() == [first]
        assert not {"apache_beam", "numba", "pyarrow"} & sys.modules.keys()
    """
    succeeds(start(script))
    for folder in "out", "joined":
        assert scores_in(tmp_path / folder) == pytest.approx(trees().expected(rows), abs=1e-6)


def test_logs_warnings_errors_and_surroundings_cross_over(start):
    script = """
        run = lambda job: child.run(job, RunnerSettings())
        logging.root.addHandler(handler := logging.Handler())
        handler.emit = (records := []).append
        logging.getLogger("wanted").setLevel(logging.INFO)
        with pytest.warns(FutureWarning, match="mind"):
            run(jobs.noisy)
        assert [(record.name, record.getMessage()) for record in records] == [("wanted", "3 rows")]

        with pytest.raises(KeyError, match="(?s)absent.*in failing"):
            run(jobs.failing)
        with pytest.raises(RuntimeError, match="Awkward: odd"):
            run(jobs.awkward)
        os.chdir("..")
        os.environ["VALUE"] = "new"
        os.umask(0o27)
        assert run(jobs.surroundings) == {"folder": os.getcwd(), "value": "new", "umask": 0o27}
        (kept,) = children()
        if not os.fork():
            run(jobs.surroundings)
            os._exit(len(children()) != 1)
        assert os.wait()[1] == 0 and children() == [kept]
        with pytest.raises(scorebeam.ScorebeamError, match="code -9"):
            run(jobs.dying)
        assert children() == []
    """
    succeeds(start(script))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_job_stops_with_its_caller(start, tmp_path, number):
    script = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            child.run(jobs.endless, RunnerSettings())
        assert children() == [] and child.run(jobs.surroundings, RunnerSettings())
    """
    caller = start(script)
    while not (tmp_path / "begun").exists():
        assert caller.poll() is None
        time.sleep(0.02)
    assert len(psutil.Process(caller.pid).children()) == 1
    caller.send_signal(number)
    # The child shares this pipe, which therefore ends only when both have gone.
    assert caller.communicate(timeout=60)[1] == ""
    assert caller.returncode == (0 if number == signal.SIGINT else -number)


@pytest.mark.parametrize(
    "options",
    [
        {"model": object()},
        {"model": "mine=__main__:model"},
        {"model": "models:/churn@champion"},
        {"model": {"a": "a.json", "b": "b.pkl"}, "trust_pickle": {"b": True}},
        {"trust_pickle": True},
        {"input": ["here.csv", "s3://bucket/rows"]},
        {"input": "/dev/fd/5"},
        {"baseline": "gs://bucket/old"},
        {"runner": "DaskRunner"},
        {"beam_options": ["--direct_num_workers=1"]},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_job_that_could_depend_on_its_caller_stays_there(options):
    plain = {"model": "m.json", "input": "rows.csv", "output": "out"}
    assert child._is_self_contained(ScoreSettings.parse(plain))
    assert not child._is_self_contained(ScoreSettings.parse(plain | options))
