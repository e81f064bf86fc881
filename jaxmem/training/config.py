"""The settings of a training run, as its TOML file gives them."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Literal

from jaxmem.data.episodes import Question
from jaxmem.data.hub import DEFAULT_MODEL
from jaxmem.errors import require, require_positive
from jaxmem.evaluation.settings import Settings
from jaxmem.memory.unrolling import Unrolling
from jaxmem.models.adapter import Adapter
from jaxmem.rollout.replay import KINDS, Kind
from jaxmem.settings import NOWHERE, TOY, Location
from jaxmem.training.credit.settings import CreditSettings
from jaxmem.training.policy_gradient import Aggregation


@dataclass(frozen=True)
class Learn:
    """The peak learning rate of each parameter. One of 0 is frozen."""

    model: float = 0.0
    adapter: float = 0.0
    head: float = 0.0
    extractor: float = 0.0
    """For `grpo`: the LoRA that `extraction.adapter` names. θ₀ writes and answers as it is."""
    rule: float = 0.0
    """For each of the rule's `learnable` parameters that has no rate of its own."""
    # Of `sgd`:
    subspace: float = 0.0
    initial_b: float = 0.0
    learning_rate: float = 0.0
    step_scales: float = 0.0
    # Of `gated`:
    sharpness: float = 0.0
    key_map: float = 0.0
    """For the objective `gate` alone."""
    # Of `gated` and `graft`:
    threshold: float = 0.0
    # Of `graft` and `ridge`:
    strength: float = 0.0
    # Of all but `sgd`:
    step_size: float = 0.0
    # Of `ridge`:
    protection: float = 0.0
    metric_scale: float = 0.0
    metric_a: float = 0.0
    metric_b: float = 0.0

    def __post_init__(self) -> None:
        for name, rate in asdict(self).items():
            require(rate >= 0, f"{name} must be 0 or more.")
        require(not (self.model and self.adapter), "model and learn.adapter cannot both be set.")

    @property
    def rates(self) -> dict[str, float]:
        return {name: rate for name, rate in asdict(self).items() if rate}


@dataclass(frozen=True)
class Optimizer:
    """AdamW, with a linear warm-up and then a cosine decay."""

    warmup_steps: int = 5
    final_share: float = 0.1
    """Of the peak rate, at the last step and after it."""
    clip: float = 1.0
    """The largest norm of each parameter's gradient."""
    weight_decay: float = 0.0
    updates: int = 1
    """Updates from each step's batch."""
    max_skips: int = 20
    """Give up after so many steps in a row that were not finite."""

    def __post_init__(self) -> None:
        require_positive(self, "clip", "updates", "max_skips")
        for name in ("warmup_steps", "final_share", "weight_decay"):
            require(getattr(self, name) >= 0, f"{name} must be 0 or more.")


@dataclass(frozen=True)
class Data:
    """The training and held-out data."""

    train: Location = NOWHERE
    """A file. Without one, `meta` trains on generated `recall` episodes."""
    held_out: Location = NOWHERE
    relations: Location = NOWHERE
    """For `meta`: a file of relations, from which every second training episode is generated."""
    benchmark: str = "episodes"
    """Reads the files of `grpo`. For `sft`: `chronos`, or one whose speakers are to be learned."""
    side: Literal["assistant", "user"] = "assistant"
    """Of a dialogue, the one that is trained."""
    context_turns: int = 6
    """For `sft` on the user's side: what each turn is shown of those before it."""
    held_out_settings: tuple[str, ...] = ()
    """`KEY=VALUE` changes under which the benchmark gives the held-out episodes."""
    episodes: int = 0
    held_out_episodes: int = 0
    """The first so many. 0 takes all of a file, or generates 1,024 and 16."""
    max_tokens: int = 2048
    """A longer conversation is refused."""

    def __post_init__(self) -> None:
        require_positive(self, "max_tokens", "context_turns")
        for name in ("episodes", "held_out_episodes"):
            require(getattr(self, name) >= 0, f"{name} must be 0 or more.")


Reward = Callable[[str, Question], float | None]
"""Scores a reply to a question. None says that it could not."""


@dataclass(frozen=True)
class Grpo:
    """The settings of the `grpo` objective."""

    agent: str = "weights"
    """A name, or `module:factory`."""
    group: int = 8
    """Rollouts of each episode."""
    questions: int = 8
    """The most that a rollout is asked. Its reward is their mean."""
    reward: str | Reward = "f1"
    """`f1`, `em`, `judge` or `module:function`; in Python, also the function itself."""
    temperature: float = 1.0
    tokens: tuple[Kind, ...] = KINDS
    """The kinds that get a gradient. All kinds are sampled."""
    clip: float = 0.2
    kl: float = 0.0
    """The weight of the divergence from the model as it starts."""
    advantage: Literal["group", "best"] = "group"
    """`best` is rejection sampling: supervised training on the best rollout of each group."""
    aggregation: Aggregation = "token"
    meta_gradient: Literal["off", "first_order", "exact"] = "off"
    """Whether, and how, the gradient also reaches θ₀ through the writes."""
    remat: bool = True
    """Keep each layer's input alone for the backward pass."""
    refresh_every: int = 50
    """Steps between new calibrations, or SVDs, of the write rule. 0 keeps the first."""
    rubric: Location = NOWHERE
    """For the user's side: the `scorer.safetensors` of a `rubric` run, in place of the judge."""
    rubric_weight: float = 0.5
    """The rest of a turn's reward is by rule."""

    def __post_init__(self) -> None:
        require_positive(self, "questions", "temperature", "clip")
        require(self.group >= 2, "group must be 2 or more: rollouts are compared with each other.")
        require(0 <= self.rubric_weight <= 1, "rubric_weight must be from 0 to 1.")
        for name in ("kl", "refresh_every"):
            require(getattr(self, name) >= 0, f"{name} must be 0 or more.")


@dataclass(frozen=True)
class Meta:
    """The settings of the `meta` objective."""

    rows_per_write: int = 16
    unrolling: Unrolling = field(default_factory=Unrolling)
    whitening_tokens: int = 0
    """Learn `sgd`'s subspace in coordinates where the keys of so many answer tokens of the training
    data are white. Raw keys are nearly parallel, and a gradient in them is badly conditioned."""
    whitening_damping: float = 1.0
    cached: bool = False
    """For `sgd` on the last `down` alone: run the model once on each pair, and then no layer."""
    shortlist: int = 1024
    """With `cached`, training's softmax is over the answers' tokens and so many likely others."""

    def __post_init__(self) -> None:
        require_positive(self, "rows_per_write", "whitening_damping", "shortlist")
        require(self.whitening_tokens >= 0, "whitening_tokens must be 0 or more.")


@dataclass(frozen=True)
class Training(Settings):
    """An agent's settings, and how to train it."""

    objective: Literal["meta", "gate", "sft", "extractor", "reader", "grpo", "ranker", "rubric"] = (
        "meta"
    )
    model: Location = field(default=Location(DEFAULT_MODEL))
    """A Hugging Face id, a folder, or `toy` for a small untrained model."""
    start_from: Location = NOWHERE
    """For `extractor` and `reader`: the LoRA of an earlier run, to train further."""
    seed: int = 0
    steps: int = 100
    batch: int = 4
    """Examples in a step."""
    micro_batch: int = 1
    """Examples, or rollouts, that go through `vmap` together. Their gradients add up."""
    evaluate_every: int = 25
    save_every: int = 25
    checkpoints: str = ""
    """In place of the run's own: a folder that all processes reach, such as `gs://bucket/run`."""
    tensorboard: bool = False
    wandb: str = ""
    """A project at Weights & Biases, which is sent the settings and the metrics."""
    learn: Learn = field(default_factory=Learn)
    optimizer: Optimizer = field(default_factory=Optimizer)
    data: Data = field(default_factory=Data)
    adapter: Adapter = field(default_factory=Adapter)
    meta: Meta = field(default_factory=Meta)
    grpo: Grpo = field(default_factory=Grpo)
    credit: CreditSettings = field(default_factory=CreditSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "steps", "batch", "micro_batch", "evaluate_every", "save_every")
        require(self.rows % self.micro_batch == 0, f"micro_batch must divide a step's {self.rows}.")
        require(
            not (self.learn.model and self.dtype == "int8"),
            "Weights in int8 are frozen. Train learn.adapter, or choose another dtype.",
        )
        scores = self.objective in ("ranker", "rubric")
        require(
            scores == bool(self.learn.head),
            "learn.head is the rate that ranker and rubric need, and is for no other objective.",
        )
        require(
            not self.learn.extractor
            or (self.objective, len(self.learn.rates), self.grpo.kl) == ("grpo", 1, 0),
            "learn.extractor is for grpo, with no other rate and no grpo.kl.",
        )
        require(
            self.objective != "gate"
            or (self.rule == "gated" and set(self.rates) <= {"key_map", "threshold", "sharpness"}),
            "gate needs rule = gated. Under learn, set only key_map, threshold and sharpness.",
        )
        require(
            self.objective in ("meta", "gate")
            or set(self.learn.rates) <= {"model", "adapter", "head", "extractor"},
            f"{self.objective} trains θ₀ alone: under learn, set only model or adapter.",
        )
        require(
            self.objective != "gate" or self.model != TOY, "gate needs a checkpoint as its model."
        )
        require(
            not self.has_one_job
            or (bool(self.learn.adapter) and self.adapter.start == "lora" and self.model != TOY),
            f"{self.objective} trains a LoRA for a checkpoint: set learn.adapter, and leave "
            "adapter.start.",
        )
        require(
            self.objective == "grpo" or not self.credit.methods,
            f"credit.methods is for grpo, and not for {self.objective}.",
        )
        require(
            self.grpo.advantage == "group" or not self.credit.methods,
            "credit.methods give their own advantages. Leave grpo.advantage.",
        )
        require(
            not self.learn.rule or bool(self.learnable),
            f"learn.rule needs {self.rule} to list its parameters' names in `learnable`.",
        )
        require(
            not self.data.relations or (self.objective == "meta" and not self.data.train),
            "data.relations is for meta's generated episodes, and so needs no data.train.",
        )
        require(self.has_one_job or not self.start_from, "start_from is for extractor and reader.")
        require(
            not self.meta.whitening_tokens
            or (self.rule, self.sgd.subspace, self.sgd.learned) == ("sgd", "random", ""),
            "meta.whitening_tokens needs rule = sgd, sgd.subspace = random and no sgd.learned.",
        )
        moves_model = self.learn.model or self.learn.adapter
        require(
            not self.meta.cached or (self.rule == "sgd" and not (self.sgd.train_a or moves_model)),
            "meta.cached needs rule = sgd, with no sgd.train_a, learn.model or learn.adapter.",
        )
        require(
            bool(self.learn.metric_b or self.ridge.learned) or not self.learn.metric_a,
            "learn.metric_a has no gradient until metric_b moves. Set learn.metric_b too.",
        )

    @property
    def learnable(self) -> tuple[str, ...]:
        """The parameters of the write rule that can be trained."""
        return getattr(self.write_rule, "learnable", ())

    @property
    def rates(self) -> dict[str, float]:
        """The peak learning rate of each thing that is trained."""
        rates = self.learn.rates
        shared = rates.pop("rule", 0)
        return dict.fromkeys(self.learnable if shared else (), shared) | rates

    @property
    def has_one_job(self) -> bool:
        """Whether the result is a LoRA that is kept apart from the model."""
        return self.objective in ("extractor", "reader")

    @property
    def rows(self) -> int:
        """The examples, or rollouts, of one step."""
        return self.batch * (self.grpo.group if self.objective == "grpo" else 1)
