"""The two kinds of frozen model: what users write, and what fleettune stores."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidatorFunctionWrapHandler, field_validator

ConfigValue = bool | int | float | str
Config = dict[str, ConfigValue]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Spec(_Frozen):
    """Written by a user, so an unknown key is a mistake."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _no_truth_value_as_number(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        value = validate(given)
        if isinstance(given, bool) and not isinstance(value, bool):
            raise ValueError("must be a number, not true or false")
        return value


class Record(_Frozen):
    """Stored in the ledger. A field added later needs a default, so that older ledgers still open."""

    model_config = ConfigDict(use_attribute_docstrings=False)
