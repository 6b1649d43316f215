import apache_beam as beam
import pytest

from scorebeam.pipeline.runners import choose_runner
from scorebeam.pipeline.settings.jobs import RunnerSettings
from scorebeam.transforms.graph import Distribute, Start


class Noting(beam.DoFn):
    def __init__(self, path):
        self.path = path

    def start_bundle(self):
        self.items = []

    def process(self, item):
        self.items.append(item)

    def finish_bundle(self):
        with self.path.open("a") as file:
            file.write(" ".join(self.items) + "\n")


@pytest.mark.parametrize(("count", "bundles"), [(0, 1), (1, 1), (3, 3), (8, 8), (21, 8)])
def test_every_item_is_handled_once_and_no_worker_is_set_up_for_nothing(tmp_path, count, bundles):
    items, notes = [f"{number:02}" for number in range(count)], tmp_path / "notes"
    start = Start([(item, item) for item in items], width=1)
    runner = choose_runner(RunnerSettings(workers=8))
    runner.run(lambda begin: begin | start | Distribute() | beam.ParDo(Noting(notes)))
    assert sorted(notes.read_text().split()) == items
    assert notes.read_text().count("\n") == bundles
