"""The scoring job: read -> predict -> write."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from posixpath import dirname
from typing import Any

from scorebeam.models import storage
from scorebeam.models.errors import RequestError
from scorebeam.pipeline import gates
from scorebeam.pipeline.checks import list_inputs, model_options, read_options, score_samples
from scorebeam.pipeline.drift import Baseline, Monitor
from scorebeam.pipeline.job import STARTED, Job, Plan
from scorebeam.pipeline.settings import ScoreSettings
from scorebeam.transforms.folder import OutputFolder
from scorebeam.transforms.model_spec import ModelSpec, pin_models
from scorebeam.transforms.scorer import Scorer
from scorebeam.transforms.source import SOURCE_COLUMNS, Source
from scorebeam.transforms.splits import group_files
from scorebeam.transforms.statistics.observing import Observer


class ScoreJob(Job):
    settings: ScoreSettings

    def __init__(self, settings: ScoreSettings, folder: OutputFolder) -> None:
        if settings.max_drift and not settings.baseline:
            raise RequestError(
                "--max-drift needs a run to compare with. Name its output folder with --baseline."
            )
        self.settings, self.folder = settings, folder
        self.inputs, self.skipped = list_inputs(settings)
        asked = {name: storage.absolute(path) for name, path in settings.model.items()}
        self._models = self._pin(asked)
        self.pins = {asked[spec.name]: spec.path for spec in self._models}
        # A lone model's name is in no column, so renaming its file does not make another job.
        self.recipe = [(spec.name * (len(asked) > 1), spec.sha256) for spec in self._models]

    def plan(self) -> Plan:
        scorer = self._scorer()
        source = Source.survey(self.inputs, scorer.needs(), read_options(self.settings))
        schema = score_samples(source, scorer, self.settings)
        groups = group_files(source, self.work_recipe)
        observer = scorer.plan_statistics(
            batches=max(len(groups), source.decoded_bytes // source.options.split_bytes, 1)
        )
        scorer = replace(scorer, observer=observer)

        def build(pipeline: Any, finished: Collection[str]) -> Any:
            from scorebeam.transforms import Predict, ReadBatches

            return pipeline | ReadBatches(source).resuming(groups, finished) | Predict(scorer)

        return Plan(
            schema=schema,
            groups=[group.name for group in groups],
            gates=[partial(gates.features_were_seen, scorer.must_see(source))],
            facts={
                "key": list(scorer.key),
                "forwarded": [name for name in source.carried.names if name not in scorer.key],
                "models": [spec.describe() for spec in self._models],
            },
            build=build,
            monitor=self._monitor(observer),
        )

    def _monitor(self, observer: Observer) -> Monitor:
        baseline = None
        if self.settings.baseline:
            features = {feature.name for feature in observer.features}
            baseline = Baseline.load(self.settings.baseline, observer.scores, features)
        return Monitor(observer.features, baseline, self.settings.max_drift)

    def _pin(self, asked: dict[str, str]) -> tuple[ModelSpec, ...]:
        """Unfinished work keeps the exports that it began with, and so does a finished day."""
        started = (self.folder.read_json(STARTED) or {}).get("pins", {})
        pins = {path: pin for path, pin in started.items() if storage.exists(pin)}
        finished = self.settings.date and not self.settings.overwrite and self.folder.manifest()
        used = {model["path"]: model["sha256"] for model in (finished or {}).get("models", [])}
        # The hash stands in for an export that has been cleared away since.
        hashes = {pin: sha256 for pin, sha256 in used.items() if dirname(pin) in asked.values()}
        pins |= {dirname(pin): pin for pin in hashes}
        paths = {name: pins.get(path, path) for name, path in asked.items()}
        return pin_models(paths, model_options(self.settings), hashes)

    def _scorer(self) -> Scorer:
        settings = self.settings
        forward_all = settings.forward == ["all"]
        scorer = Scorer(
            models=self._models,
            key=tuple(dict.fromkeys(settings.key)),
            forward=() if forward_all else tuple(settings.forward),
            forward_all=forward_all,
            bind=settings.bind,
            allow_missing=tuple(settings.allow_missing),
        ).checked()
        return replace(scorer, key=scorer.key or tuple(SOURCE_COLUMNS.names))
