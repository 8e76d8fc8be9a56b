"""The `model`, `channel` and `train` settings. Worlds and methods declare their own."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_serializer, field_validator

from heedful.config.literals import to_json
from heedful.limits import Episodes, Fraction, Positive, Weight, Width

Encoder = Literal["dense", "conv", "set"]
Share = Annotated[float, Field(gt=0, le=1)]
Steps = Annotated[int, Field(ge=0, le=4_000_000_000)]


class Section(BaseModel):
    """Some settings, which refuse unknown keys and numbers that are not finite."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelSettings(Section):
    """The `model.*` settings: an agent's network. docs/settings.md explains each."""

    encoder: str | dict[str, Encoder] | None = None
    width: Width = 64
    layers: Annotated[int, Field(ge=1, le=16)] = 1
    final_layers: Annotated[int, Field(ge=0, le=16)] = 0
    memory: Literal["none", "gru", "lstm"] = "none"
    recall: bool = True
    reader: Literal["dense", "lstm", "branch"] = "dense"
    shared: bool = True
    names: bool = True
    scaling: bool = False
    critic: Literal["shared", "separate"] = "shared"

    @field_validator("memory", mode="before")
    @classmethod
    def _none_is_a_name(cls, value: Any) -> Any:
        return "none" if value is None else value


class ChannelSettings(Section):
    """The `channel.*` settings: what is wrong with the link. docs/settings.md explains each."""

    drop: Fraction = 0.0
    noise: Weight = 0.0
    bits: Annotated[int, Field(ge=1, le=16)] | None = None
    delay: Annotated[int, Field(ge=0, le=256)] = 0
    range: Weight | None = None


class TrainSettings(Section):
    """The `train.*` settings: how a team learns. docs/settings.md explains each."""

    steps: Annotated[Steps, Field(ge=1)] = 2_000_000
    objective: Literal["ppo", "a2c"] = "ppo"
    optimiser: Literal["adam", "muon"] = "adam"
    precision: Literal["float32", "bfloat16"] = "float32"
    worlds: Annotated[int, Field(ge=1, le=262_144)] = 128
    rollout: Annotated[int, Field(ge=1, le=8192)] = 32
    epochs: Annotated[int, Field(ge=1, le=100)] = 1
    minibatches: Annotated[int, Field(ge=1, le=4096)] = 8
    learning_rate: Weight = 3e-3
    final_learning_rate_share: Fraction = 0.05
    discount: Fraction = 0.98
    gae_lambda: Fraction = 0.9
    clip: Positive = 0.2
    entropy_weight: Weight = 0.03
    final_entropy_weight_share: Fraction = 1.0
    entropy_until: Share = 1.0
    value_weight: Weight = 0.5
    gradient_clip: Positive = 1.0
    team_reward: Fraction = 0.0
    goal_bonus: Weight = 0.0
    bonus_until: Share = 0.5
    normalise: bool = True
    log_every: Annotated[Steps, Field(ge=1)] | None = None
    eval_every: Annotated[Steps, Field(ge=1)] | None = None
    eval_episodes: Episodes = 256
    greedy: bool = False
    start_from: str | None = None
    team: str | list[str | int] | int | None = None


class Settings(Section):
    """Every setting of a run, by section."""

    world: dict[str, Any] = {}
    method: dict[str, Any] = {}
    model: ModelSettings = ModelSettings()
    channel: ChannelSettings = ChannelSettings()
    train: TrainSettings = TrainSettings()

    @field_serializer("world", "method", when_used="json")
    def _in_their_own_types(self, section: dict[str, Any]) -> dict[str, Any]:
        return {name: to_json(value) for name, value in section.items()}
