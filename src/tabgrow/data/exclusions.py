"""The reasons for which a model does not use a column."""

from dataclasses import dataclass

# Model files store the codes, so those never change. The descriptions are only displayed.
_DESCRIPTIONS = {
    "empty": "empty",
    "constant": "constant",
    "user_request": "by request",
    "identifier": "an ID or a name",
    "pii": "personal data",
    "target_leakage": "target leakage",
    "group_identifier": "it names entities",
    "target_copy": "it equals the target",
    "duplicate": "a copy of {original_column!r}",
    "weak_evidence": "too little evidence",
    "too_few_labels": "in too few labelled rows",
    "absent": "absent from an update",
}


@dataclass(frozen=True)
class ExclusionReason:
    code: str
    original_column: str = ""  # the column that a duplicate repeats

    def __post_init__(self) -> None:
        if self.code not in _DESCRIPTIONS:
            raise ValueError(f"code must be one of {list(_DESCRIPTIONS)}, not {self.code!r}.")

    @classmethod
    def from_duplicate(cls, original_column: str) -> ExclusionReason:
        return cls("duplicate", original_column)

    @property
    def description(self) -> str:
        """The text that `set_aside_` and the reports display."""
        return _DESCRIPTIONS[self.code].format(original_column=self.original_column)

    def to_json(self) -> dict[str, str]:
        if not self.original_column:
            return {"code": self.code}
        return {"code": self.code, "original_column": self.original_column}

    @classmethod
    def from_json(cls, stored: dict[str, str]) -> ExclusionReason:
        return cls(stored["code"], stored.get("original_column", ""))


EMPTY = ExclusionReason("empty")
CONSTANT = ExclusionReason("constant")
USER_REQUEST = ExclusionReason("user_request")
IDENTIFIER = ExclusionReason("identifier")
PII = ExclusionReason("pii")
TARGET_LEAKAGE = ExclusionReason("target_leakage")
GROUP_IDENTIFIER = ExclusionReason("group_identifier")  # it only determines the validation folds
TARGET_COPY = ExclusionReason("target_copy")
WEAK_EVIDENCE = ExclusionReason("weak_evidence")  # an added column without a measurable effect
TOO_FEW_LABELS = ExclusionReason("too_few_labels")  # a stage uses it, but not the base model
ABSENT = ExclusionReason("absent")  # the last update did not include it

# `grow` evaluates a column again unless it was excluded for one of these reasons.
PERMANENT_REASONS = (USER_REQUEST, IDENTIFIER, PII, TARGET_LEAKAGE, GROUP_IDENTIFIER, TARGET_COPY)
