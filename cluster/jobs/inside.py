"""What a process knows of the Ray job that it runs in. Only the standard library: nodes may lack the rest."""

import json
import os
import sys

PYTHON_VARIABLE = "FLEETTUNE_JOB_PYTHON"


def this_job() -> str | None:
    """The id of the job, if the Jobs API started this process or one of its parents."""
    config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}")
    job: str | None = config.get("metadata", {}).get("job_submission_id")
    return job


def name_python() -> None:
    """Ray calls this before it runs a job's command. `python` on the PATH need not be the one that has Ray."""
    os.environ[PYTHON_VARIABLE] = sys.executable
