"""Scores each day once it is over. Airflow 3 and scorebeam keep their own environments."""

from datetime import UTC, datetime, timedelta

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG

with DAG(
    "churn_scores",
    schedule="0 3 * * *",
    start_date=datetime(2026, 3, 1, tzinfo=UTC),
    catchup=False,
):
    BashOperator(
        task_id="score",
        # The summary is the last line of output, which Airflow keeps as the task's XCom.
        bash_command='exec "$SCOREBEAM" score --config "$CONFIG" --date "$DAY" --json',
        env={
            "SCOREBEAM": "/opt/scorebeam/.venv/bin/scorebeam",
            "CONFIG": "/srv/churn/job.toml",
            # A run that is started by hand may have no logical date.
            "DAY": "{{ macros.ds_add((dag_run.logical_date or dag_run.run_after) | ds, -1) }}",
        },
        append_env=True,
        # A retry is always safe: it resumes, finds the day done, or finds it still being written.
        retries=6,
        retry_delay=timedelta(minutes=30),
    )
