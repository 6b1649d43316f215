import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scorebeam.models.candidates import MaterializedReport, candidate_metrics

plain = st.dictionaries(
    st.text(), st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(), max_size=3
)


@given(st.builds(MaterializedReport, st.integers(), st.text(), plain, plain, plain, st.booleans()))
def test_report_round_trips_through_json_with_its_types(report):
    assert repr(MaterializedReport.from_json(report.to_json())) == repr(report)


def test_report_makes_values_plain():
    attributes = {"text": "é".encode(), "flag": np.True_, "count": np.array(3)}
    report = MaterializedReport(np.int64(1), "a", {}, attributes, {"auc": np.float32("nan")})
    again = MaterializedReport.from_json(report.to_json())
    assert repr(again.attributes) == repr({"text": "é", "flag": True, "count": 3})
    assert np.isnan(again.metrics["auc"])
    assert again.included_in_final_ensemble is False


def test_report_refuses_other_values_by_key():
    with pytest.raises(ValueError, match='"curve" is of type list'):
        MaterializedReport(0, "a", {}, {}, {"curve": [1, 2]})


@pytest.mark.parametrize("text", ["", "[]", '{"name": "a"}'])
def test_other_json_is_refused(text):
    with pytest.raises(ValueError, match="not the JSON of a candidate's report"):
        MaterializedReport.from_json(text)


def test_shared_metrics_of_the_best_stand_at_top_level_except_loss():
    candidates = {"a": {"auc": 0.7, "loss": 2}, "auc": {"auc": 0.9, "loss": 1, "depth": 6}}
    assert candidate_metrics(candidates, best=1) == {
        "auc": 0.9,
        "a/auc": 0.7,
        "a/loss": 2,
        "auc/auc": 0.9,
        "auc/loss": 1,
        "auc/depth": 6,
    }


@pytest.mark.parametrize("best", [-1, 1])
def test_best_must_be_a_candidate(best):
    with pytest.raises(ValueError, match='candidates are "a"'):
        candidate_metrics({"a": {}}, best)


def test_clashing_names_are_refused():
    with pytest.raises(ValueError, match='"label/mean"'):
        candidate_metrics({"label": {"mean": 1, "label/mean": 2}}, best=0)


def test_needs_no_tensorflow():
    code = "import sys, scorebeam.models.candidates; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
