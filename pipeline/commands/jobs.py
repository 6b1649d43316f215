"""`scorebeam score` and `scorebeam rejoin`."""

import json
from collections.abc import Callable
from typing import Any

from scorebeam.models import storage
from scorebeam.pipeline.commands.display import print_table, printable, say, showing_progress
from scorebeam.pipeline.commands.inspect import notes_on
from scorebeam.pipeline.job import Job, Outcome, run_job
from scorebeam.pipeline.settings import JobSettings, RejoinSettings, ScoreSettings


def score(settings: ScoreSettings, as_json: bool) -> None:
    from scorebeam.pipeline.score import ScoreJob

    _run(ScoreJob, settings, as_json, "Scoring", "Scored")


def rejoin(settings: RejoinSettings, as_json: bool) -> None:
    from scorebeam.pipeline.rejoin import RejoinJob

    _run(RejoinJob, settings, as_json, "Joining", "Joined")


def _run(
    make_job: Callable[..., Job], settings: JobSettings, as_json: bool, doing: str, did: str
) -> None:
    with showing_progress(doing) as progress:
        outcome = run_job(make_job, settings, progress)
    if as_json:
        summary = {
            "status": outcome.status,
            "exit_code": 0,
            "output": storage.absolute(settings.output),
        }
        print(json.dumps(summary | outcome.manifest))
    elif outcome.status == "planned":
        _print_plan(outcome.manifest, settings)
    else:
        print(_closing_line(outcome, settings.output, did))
        for note in notes_on(outcome.manifest):
            print(printable(note))


def _closing_line(outcome: Outcome, output: str, did: str) -> str:
    rows, seconds = outcome.manifest["rows_written"], outcome.manifest["seconds"]
    if outcome.status == "already done":
        return f"Nothing to do: {output} already holds this job's {rows:,} rows."
    reused = f"; {outcome.rows_reused:,} were kept from an earlier attempt" * bool(
        outcome.rows_reused
    )
    rate = (rows - outcome.rows_reused) / seconds
    return f"{did} {rows:,} rows into {output} in {seconds:.1f} s ({rate:,.0f} rows/s{reused})."


def _print_plan(plan: dict[str, Any], settings: JobSettings) -> None:
    files, skipped = len(plan["inputs"]), len(plan["skipped_inputs"])
    size = sum(file["size"] for file in plan["inputs"])
    rows = [
        (
            "input",
            f"{files:,} files, {size / 1e6:,.1f} MB; {skipped:,} passed over",
        ),
        *(("model", f"{model['path']} ({model['kind']})") for model in plan["models"]),
        ("output", f"{settings.output} ({settings.format})"),
        *(("column", f"{name}: {type_}") for name, type_ in plan["columns"].items()),
        ("runner", settings.runner),
    ]
    print_table(["", ""], rows)
    say("The checks passed. Nothing was written, because of --dry-run.")
