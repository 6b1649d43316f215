"""`scorebeam inspect`: what a model needs and gives, or what an output folder holds."""

import json
from typing import Any

from scorebeam.models import storage
from scorebeam.models.errors import RequestError
from scorebeam.models.loading import load_model
from scorebeam.models.versions import newest_version
from scorebeam.pipeline.checks import model_options
from scorebeam.pipeline.commands.display import print_table, printable
from scorebeam.pipeline.report.notes import notes_on as notes_on
from scorebeam.pipeline.settings import InspectSettings
from scorebeam.transforms.folder import Manifest, OutputFolder


def inspect(settings: InspectSettings, as_json: bool) -> None:
    folder = OutputFolder(storage.absolute(settings.path))
    if manifest := folder.manifest():
        facts = {"complete": folder.holds(manifest), **manifest}
    elif storage.exists(folder.staging().folder):
        raise RequestError(
            f"{folder.path} holds a job that is running or was stopped, and no result yet. "
            "Run its command again to finish it."
        )
    else:
        facts = _describe_model(settings)
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        (_print_result if manifest else _print_model)(facts)


def _describe_model(settings: InspectSettings) -> dict[str, Any]:
    path = newest_version(settings.path)
    model = load_model(path, **model_options(settings))
    return {
        "path": path,
        **model.describe(),
        "inputs": [
            {"name": f.name, "type": str(f.type), "required": f.required}
            | ({} if f.categories is None else {"categories": len(f.categories)})
            for f in model.features
        ],
        "outputs": [
            {
                "name": output.name,
                "type": str(output.type),
                "forwarded": output.name in model.forwarded,
            }
            for output in model.output_schema
        ],
    }


def _print_model(facts: dict[str, Any]) -> None:
    inputs, outputs = facts.pop("inputs"), facts.pop("outputs")
    print_table(
        ["", ""], ((name.replace("_", " "), _plain(value)) for name, value in facts.items())
    )
    print()
    print_table(
        ["Input", "Type", ""],
        (
            (
                i["name"],
                i["type"],
                f"{i['categories']:,} categories"
                if "categories" in i
                else "required" * i["required"],
            )
            for i in inputs
        ),
    )
    print()
    print_table(
        ["Output", "Type", ""],
        ((o["name"], o["type"], "forwarded" * o["forwarded"]) for o in outputs),
    )


def _print_result(manifest: Manifest) -> None:
    counts = "{rows_read:,} read = {rows_written:,} written + {rows_rejected:,} rejected"
    print_table(
        ["", ""],
        [
            ("state", "complete" if manifest["complete"] else "INCOMPLETE: run the job again"),
            ("committed", manifest["committed_at"]),
            ("rows", counts.format(**manifest)),
            ("files", f"{len(manifest.get('inputs', [])):,} in, {len(manifest['parts']):,} out"),
            *(
                ("model", f"{m['path']} ({m['kind']}, {m['sha256'][:12]})")
                for m in manifest.get("models", [])
            ),
            ("columns", _plain(list(manifest.get("columns", [])))),
        ],
    )
    for note in notes_on(manifest):
        print(printable(note))


def _plain(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
