"""The unit of a bench job, and what came of it."""

from ..record import Record
from .refusal import Refusal
from .report import Report
from .spec import Case


class Task(Record):
    device_id: str
    model: str
    """As the job names it."""
    case: Case = Case()

    @property
    def model_name(self) -> str:
        return self.model.rpartition("/")[2] if self.model.startswith(("/", "~")) else self.model

    @property
    def label(self) -> str:
        return f"{self.model_name} ({self.case})" if str(self.case) else self.model_name


class Outcome(Record):
    """A report or a refusal; both where the CPU did the work of the GPU."""

    task: Task
    report: Report | None = None
    refusal: Refusal | None = None
