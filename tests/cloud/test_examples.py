import shlex
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from tests.cloud.support import scores_at, write_shards
from tests.support import ROOT, trees

pytestmark = pytest.mark.timeout(60)


def test_the_crontab_line_waits_for_a_day_and_scores_it_once(command, tmp_path):
    home = shutil.copytree(ROOT / "examples/schedule", tmp_path / "churn")
    line = (home / "crontab").read_text().splitlines()[-1].replace("/srv/churn", str(home))
    arguments = shlex.split(line.partition(">>")[0])[6:]
    day = f"day={datetime.now(UTC).date() - timedelta(1)}"
    arguments[arguments.index("yesterday")] = day.removeprefix("day=")  # Midnight may pass.
    (home / "models").mkdir()
    shutil.copy(trees().path, home / "models/churn")
    rows = write_shards(home / "customers" / day, 5)

    assert command(*arguments).code == 2
    (home / "customers" / day / "_SUCCESS").touch()
    assert command(*arguments).code == 0
    assert scores_at(home / "scores" / day) == pytest.approx(trees().expected(rows))
    assert "Nothing to do" in command(*arguments).out
