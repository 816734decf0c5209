import re
import subprocess
import sys
from pathlib import Path

import pytest

import fleettune.driver
from support.studies import study_document, write_study

MANUAL = (Path(__file__).parents[2] / "docs" / "python-api.md").read_text()


def test_every_name_can_be_called_and_is_in_the_manual():
    for name in fleettune.driver.__all__:
        assert callable(getattr(fleettune.driver, name)), name
        assert re.search(rf"`{name}[`(]", MANUAL), name
    with pytest.raises(ImportError):
        from fleettune.driver import nothing  # noqa: F401


@pytest.mark.live
def test_the_manuals_example_runs_without_importing_ray(tmp_path):
    write_study(tmp_path, study_document(budget={"trials": 2}))
    example = re.search(r"```python\n(.*?)```", MANUAL, re.S)[1]
    check = "import sys; assert 'ray' not in sys.modules"
    run = subprocess.run(
        [sys.executable, "-c", example + check], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "safe rate" in run.stdout
    assert (tmp_path / "chat.html").read_text().lower().startswith("<!doctype html>")
