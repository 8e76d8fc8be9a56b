"""The types of what heedful measures: evaluations, logs, audits, comparisons and checks.

Each is a plain dict, with the same keys in Python, in a run's files and in `--json` output. A
number that is not finite is null in JSON. Nothing here loads JAX.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NotRequired, TypedDict, TypeGuard

from pydantic import SkipValidation

#: The low and high ends of a 95% interval, or None if there were too few samples.
Interval = list[float] | None
#: A value for each pair of agents, indexed [receiver][sender].
Matrix = Sequence[Sequence[float | None]]


class Attention(TypedDict):
    """How well attention weights above 0.5 match the target, and what they say of influence."""

    precision: float | None  # the share of attended links that were targets
    recall: float | None  # the share of target links that were attended
    #: In an audit only: the rank correlation between a link's weight and its influence.
    faithfulness: NotRequired[float | None]


class Evaluation(TypedDict):
    """How well a team played over some episodes.

    Only a result stored by release 0.1.0 lacks `agent_scores` and `scores_cancel`. They are not
    filled in, since they cannot be known without playing again.
    """

    score: float  # the mean over episodes of the return, summed over the team
    score_std: float  # the score's standard deviation over episodes
    agent_scores: NotRequired[dict[str, float | None]]  # each agent's mean return, by name
    scores_cancel: NotRequired[bool]  # whether the team's returns sum to 0 in every episode
    episodes: int  # how many were played
    metrics: dict[str, float | None]  # the world's own, as means per episode
    episode_steps: float  # the mean length of an episode
    bits_per_step: float | None  # sent by one agent in one step, on average
    attention: Attention | None  # None unless there is both attention and a target
    code_differs: NotRequired[list[str]]  # the parts of the user's code changed since training


class Result(Evaluation):
    """The evaluation at the end of training, which `result.json` holds."""

    steps: int  # of training; 0 for a method that does not learn
    steps_per_second: float  # of training, without compilation
    run: NotRequired[str]  # the run's folder; never stored, so that the folder can be moved
    stopped_early: NotRequired[bool]  # whether a callback ended training before `train.steps`


def is_result(evaluation: Evaluation) -> TypeGuard[Result]:
    """Tell whether an evaluation is the one that ended a run, and so describes its training too."""
    return "steps" in evaluation


class LogRow(TypedDict):
    """One stretch of training, as a line of `metrics.jsonl`.

    These are not all its keys. A row also has a float for each term that the learner reports, such
    as `policy_loss` and `entropy`. Those depend on the method and the objective, so they cannot be
    declared; docs/runs.md lists the usual ones.
    """

    steps: int  # of training so far
    seconds: float  # of training so far, without compilation
    episodes: int  # how many ended in this stretch
    score: float | None  # their mean; None until every world has ended an episode
    metrics: dict[str, float | None]  # the world's own, as means over the same episodes
    attention_manipulation: NotRequired[float | None]  # in nats, for discrete messages
    #: With `train.eval_every`. It is not validated, so that a null score does not cost the row.
    eval: NotRequired[Annotated[Evaluation, SkipValidation]]


class Loss(TypedDict):
    """The score that a team loses when its messages are interfered with in one way."""

    loss: float  # the mean over paired episodes; negative if the team did better
    ci: Interval  # over episodes


class Losses(TypedDict):
    """The score that a team loses without the messages of some senders."""

    mute: Loss  # when the messages do not arrive
    shuffle: Loss  # when they are swapped for the same senders' from another episode


class Dependence(Losses):
    """How much a team needs its messages. `mute` and `shuffle` are for all senders at once."""

    senders: list[Losses | None]  # for each agent alone; None for one that was not tried


class Benefit(TypedDict):
    """What talking gained over teams that were trained in silence on the same terms.

    An audit stored by release 0.1.0 lacks the last three keys.
    """

    gain: float  # the mean of `scores` minus the mean of `silent_scores`
    ci: Interval  # over seeds; None with one silent seed
    scores: list[float]  # of each seed of the talking method
    silent_scores: list[float]  # of each silent seed
    steps: NotRequired[int]  # of training, the same for both
    silent_memory: NotRequired[bool]  # whether the silent teams had memory
    missing_seeds: NotRequired[int]  # the runs left out because they failed or are unfinished


class Goals(TypedDict):
    """How a message changes a receiver's chance of pursuing the sender's goal."""

    with_message: Matrix  # the chance with the real message
    without: Matrix  # the chance with another message
    manipulation: Matrix  # the divergence between the two, in nats


class Signalling(TypedDict):
    """What discrete messages say about actions, in nats (Lowe et al., 2019)."""

    entropy: list[float]  # of each agent's words
    speaker_consistency: list[float]  # mutual information of each agent's words and own actions
    coordination: Matrix  # mutual information of the sender's words and the receiver's actions


class Samples(TypedDict):
    """How many cases are behind each entry of an audit's matrices."""

    linked: Matrix  # the probed steps on which the sender could reach the receiver
    raised: Matrix  # those of them on which the message was not all zeros


class _Measured(TypedDict):
    agents: list[str]  # every agent's name, in the order of the matrices' rows and columns
    team: list[str]  # the agents that use the channel
    is_silent: bool  # whether the team never sends anything
    episodes: int  # how many were played
    score: float  # their mean score, with the messages untouched
    influence: Matrix  # how far a message moves the receiver's policy, in nats
    attention_manipulation: Matrix | None  # as influence, but against other words only
    goals: Goals | None  # None unless the world names goals and a message was raised
    samples: Samples  # the counts behind the three measures above
    mean_influence: float  # over all links
    untrained_influence: float  # the same mean for an untrained team, as a baseline
    #: The divergence 0, 1, 2... steps after a changed message. None if the world cannot be forked.
    delayed_influence: list[float | None] | None
    signalling: Signalling | None  # None unless both messages and actions are discrete
    dependence: Dependence  # the score lost without messages
    skipped: dict[str, str]  # the reason for each measure that was left out


class Measures(_Measured):
    """What playing a team shows of its messages, with nothing known of its run."""

    faithfulness: float | None  # which an `Audit` holds under `attention`


class Audit(_Measured):
    """Whether a team's messages matter, and whose. docs/audit.md explains each measure."""

    method: str  # the name of the audited method
    trained_steps: int | None  # of the audited weights; None in an audit by release 0.1.0
    code_differs: list[str]  # the parts of the user's code changed since training
    scores_cancel: bool  # whether the team's returns sum to 0 in every episode
    attention: Attention | None  # None for a method without attention
    benefit: Benefit | None  # None without silent runs to compare with
    sentences: list[str]  # all of this in words


class Failure(TypedDict):
    """A run of a comparison that did not finish, and why."""

    seed: int  # which of the row's runs it was
    error: str  # the message, which may have several lines


class TableRow(TypedDict):
    """One method under one choice of settings. Means are over the seeds that have finished."""

    method: str  # the method's name
    label: str | None  # the row's unique name; None if its method and settings name it
    settings: dict[str, Any]  # only those that are varied
    runs: list[str]  # each seed's folder, relative to the comparison's
    score: float | None  # None until a seed has finished
    ci: Interval  # of the score, over seeds
    seed_scores: list[float | None]  # None for a seed that failed or is unfinished
    score_std: float | None  # the mean of the seeds' standard deviations over episodes
    episodes: int | None  # the fewest that a seed was evaluated on
    agent_scores: dict[str, float | None]  # each agent's mean return, by name
    scores_cancel: bool  # whether the team's returns sum to 0 for every finished seed
    metrics: dict[str, float | None]  # the world's own
    seed_metrics: dict[str, list[float | None]]  # the same, for each finished seed
    bits_per_step: float | None  # sent by one agent in one step
    steps_per_second: float | None  # of training; 0 for a method that does not learn
    failures: list[Failure]  # the seeds that failed


class ComparisonTable(TypedDict):
    """The results of a comparison so far, which `table.json` holds."""

    format: int  # the version of the folder's format
    world: str  # the world's name
    seeds: list[int]  # the same for every row
    command: str | None  # the command that makes it again, if there is one
    rows: list[TableRow]  # one for each method and choice of varied settings
    out: NotRequired[str]  # the comparison's folder; never stored


class CheckReport(TypedDict):
    """What `heedful check` learns of a world by playing it at random."""

    world: str  # the world's name
    method: str | None  # the method that was tried on it, if any
    kind: str  # what sort of environment it is, in words
    agents: list[str]  # every agent's name
    observation_spaces: list[str]  # each agent's, in words
    action_spaces: list[str]  # each agent's, in words
    action_masks: bool  # whether the world says which actions are legal
    targets: list[str]  # the names that `method.target` can take
    observation_range: list[float] | None  # the least and greatest value seen, if finite
    reward_range: list[float] | None  # the least and greatest reward, if finite
    episode_steps: float | None  # the mean length of the episodes that ended
    score: float | None  # their mean score
    steps_per_second: float  # of random play
    problems: list[str]  # what must be put right
    notes: list[str]  # what may make training hard


class ReplayLayer(TypedDict):
    """What stays the same, through a replay, about one kind of shape. See `scene.Shapes`."""

    name: str  # for the legend; "" leaves it out
    form: str  # "disc", "square", "diamond" or "line"
    colour: str  # in hexadecimal, perhaps with an opacity
    seen_by: list[int] | None  # the agent that sees each shape; None if they are always drawn


class ReplayAbout(TypedDict):
    """What stays the same on every step of a replay."""

    agents: Sequence[str]  # every agent's name
    width: float  # of the scene, in the world's units
    height: float  # of the scene, in the world's units
    layers: list[ReplayLayer]  # in drawing order; the last is the agents
    outline: list[str]  # a name for each entry of the `policy` array: options, then controls
    names_actions: NotRequired[bool]  # whether those names are the world's own, not numbers
    trained_steps: int  # of the weights that played
    is_whole: bool  # False if the recording stopped before the episode ended
