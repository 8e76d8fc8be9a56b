"""What `run.json` and `comparison.json` hold, and how they are read in any format."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError, field_validator

from heedful.config.literals import from_json
from heedful.config.recipe import KINDS, Recipe
from heedful.config.settings import Settings
from heedful.env.agent_layout import AgentLayout
from heedful.limits import UsageError
from heedful.runs.files import read_json
from heedful.runs.fingerprint import Fingerprint
from heedful.runs.migrations import FORMAT, Migration


class Origin(BaseModel):
    """All that a run comes from: its recipe, and its fingerprint unless it is of format 1."""

    world: str
    method: str
    seed: int
    settings: Settings
    preset: str | None = None
    given: tuple[str, ...] = ()
    fingerprint: Fingerprint | None = None

    @classmethod
    def of(cls, recipe: Recipe, fingerprint: Fingerprint | None) -> Origin:
        """Take down a recipe and its fingerprint."""
        fields = {name: getattr(recipe, name) for name in cls.model_fields if hasattr(recipe, name)}
        return cls(**fields, fingerprint=fingerprint)

    @property
    def recipe(self) -> Recipe:
        """The recipe, which is not allowed to run any outside code."""
        named = self.world, self.method, self.seed, self.settings
        return Recipe(*named, preset=self.preset, given=self.given)

    @field_validator("settings", mode="before")
    @classmethod
    def _in_their_own_types(cls, stored: Any) -> Any:
        if not isinstance(stored, dict):
            return stored
        return stored | {
            kind: {name: from_json(value) for name, value in stored[kind].items()}
            for kind in KINDS
            if isinstance(stored.get(kind), dict)
        }


class Record(Origin):
    """What `run.json` holds."""

    format: int
    world_version: int | str
    spec: dict[str, Any]
    agent_layout: AgentLayout | None = None
    rounds: int
    #: Whether it learns without ever speaking, and so shows what talking gains.
    is_silent_control: bool
    #: The steps that went into the weights of `train.start_from`. None if that is not known.
    earlier_steps: int | None = 0
    packages: dict[str, str]
    command: str | None = None


class ComparisonRow(BaseModel):
    """One method under one choice of settings, with the folder of each seed."""

    method: str
    label: str | None = None
    settings: dict[str, Any]  # those that are varied
    runs: list[str]


class ComparisonRecord(BaseModel):
    """What `comparison.json` holds."""

    format: int
    world: str
    seeds: list[int]
    command: str | None
    rows: list[ComparisonRow]
    plan: list[Origin]  # for each row


def read[Stored: BaseModel](
    file: Path, kind: type[Stored], migrations: Sequence[Migration]
) -> Stored:
    """Read a record of any format, through the `migrations` from its own to the present one."""
    content = read_json(file)
    stated = content.get("format") if isinstance(content, dict) else None
    if isinstance(stated, int) and stated > FORMAT:
        raise UsageError(f"{file.parent} has format {stated}. Upgrade heedful.")
    try:
        for migrate in migrations[stated - 1 :] if isinstance(stated, int) else ():
            content = migrate(content)
        return kind.model_validate(content)
    except ValidationError as failure:
        error = failure.errors()[0]
        place = ".".join(map(str, error["loc"]))
        raise UsageError(f"{file} is damaged: {place}: {error['msg']}.") from None
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UsageError(f"{file} is damaged: {error!r}.") from None
