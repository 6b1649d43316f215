"""Rewrites expected/ with the real tf.estimator's answers. Needs tensorflow-cpu==2.15.1.

From the repository's root: python -m tests.models.estimator.make_expected
"""

import json
import shutil
from pathlib import Path
from tempfile import mkdtemp

import tensorflow as tf

from tests.models.estimator import scenarios as s


def keep_checkpoint(case):
    label, make = s.CANNED[case]
    prefix = Path(make(tf.estimator, mkdtemp()).train(s.input_fn(label)).latest_checkpoint())
    folder = s.EXPECTED / case
    folder.mkdir(parents=True)
    for suffix in ("index", "data-00000-of-00001"):
        shutil.copy(f"{prefix}.{suffix}", folder)
    (folder / "checkpoint").write_text(f'model_checkpoint_path: "{prefix.name}"\n')


def main():
    shutil.rmtree(s.EXPECTED, ignore_errors=True)
    for case in s.CANNED:
        keep_checkpoint(case)
    answers = {
        "heads": {case: s.observe_head(tf.estimator, case, mkdtemp()) for case in s.HEADS},
        "canned": {case: s.observe_canned(tf.estimator, case, mkdtemp()) for case in s.CANNED},
        "errors": {case: s.observe_error(tf.estimator, case, mkdtemp()) for case in s.MISTAKES},
        "steps": s.observe_steps(tf.estimator, mkdtemp()),
    }
    for name, answer in answers.items():
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in answer.items()]
        (s.EXPECTED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
