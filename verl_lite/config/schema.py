"""The type and the range of every config key. Each key's default and description are in conf/config.yaml.

Each class is one section, and `Config`, at the end, is the whole. parse.py builds them from nested dicts, and refuses
a value that breaks the `Rule` in its type. To add a key, add a field here and a line with a comment there.
"""

import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Annotated, Any, Literal

from verl_lite.config.parse import Rule

Count = Annotated[int, Rule("at least 1", lambda x: x >= 1)]
Natural = Annotated[int, Rule("at least 0", lambda x: x >= 0)]
CountOrOff = Annotated[int, Rule("positive, or -1 or 0 for off", lambda x: x >= -1)]
Positive = Annotated[float, Rule("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Rule("at least 0", lambda x: x >= 0)]
Share = Annotated[float, Rule("above 0 and at most 1", lambda x: 0 < x <= 1)]
BelowOne = Annotated[float, Rule("at least 0 and below 1", lambda x: 0 <= x < 1)]
Fraction = Annotated[float, Rule("from 0 to 1", lambda x: 0 <= x <= 1)]
AtLeastOne = Annotated[float, Rule("at least 1", lambda x: x >= 1)]
Bounds = Annotated[list[float], Rule("[low, high] around 1", lambda x: len(x) == 2 and 0 <= x[0] < 1 < x[1])]

AggregationMode = Literal[
    "prompt-mean", "token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"
]
SandboxName = Literal["bubblewrap", "docker", "podman", "kubernetes", "none"]
Strategy = Literal["monitor", "mask", "shape", "early_stop"]
Schedule = Literal["constant", "cosine", "linear"]
KlEstimator = Literal["low_var_kl", "kl", "abs", "mse"]
ADAPTER_WEIGHTS = "adapter_model.safetensors"  # the file in the folder of model.lora_adapter_path
UNMIXED = "all"  # the one source of a run without data.sources


@dataclass(frozen=True)
class ModelConfig:
    """`model`: the policy's starting weights, its LoRA adapters, and the ways to save memory inside its layers."""

    path: str
    trust_remote_code: bool
    enable_gradient_checkpointing: bool
    enable_activation_offload: bool
    mlp_tile_tokens: Natural
    lora_rank: Natural
    lora_alpha: Count
    target_modules: Annotated[list[str], Rule("at least one name", bool)]
    exclude_modules: list[str]
    lora_adapter_path: str | None
    load_in_4bit: bool


@dataclass(frozen=True)
class TaskDataConfig:
    """The keys of `data` that say how one source's tasks are read: its files, columns and limits of length."""

    train_files: list[str]
    val_files: list[str]
    task_kwargs: dict[str, Any]
    val_fraction: BelowOne
    train_max_samples: CountOrOff | None
    val_max_samples: CountOrOff | None
    shuffle: bool
    admitted: list[str]
    blocked: list[str]
    prompt_key: str
    answer_key: str | None
    messages_key: str
    tools_key: str
    default_source: str
    max_prompt_length: Count
    long_prompts: Literal["leave_out", "keep_end"]
    max_response_length: Count
    apply_chat_template_kwargs: dict[str, Any]

    @property
    def kept_prompt_tokens(self) -> int | None:
        """How many tokens are kept of the end of a prompt without images, or None if prompts are never cut."""
        return self.max_prompt_length if self.long_prompts == "keep_end" else None


@dataclass(frozen=True)
class DataConfig(TaskDataConfig):
    """`data`: the tasks, and how they are drawn into batches."""

    batch_source: Literal["auto", "rollouts", "transcripts"]
    train_batch_size: Count
    sources: "dict[str, SourceConfig]"


@dataclass(frozen=True)
class ValidationConfig:
    """`rollout.val_kwargs`: how episodes are sampled in validation and evaluation."""

    n: Count
    temperature: NonNegative
    top_p: Share
    top_k: CountOrOff


SAMPLING_KEYS = tuple(key.name for key in fields(ValidationConfig))  # `rollout` has them too, for training


@dataclass(frozen=True)
class DispatchConfig:
    """`rollout.dispatch`: when an engine has room to start another episode of an agent."""

    max_episodes: Count | None
    kv_margin: Positive | None


@dataclass(frozen=True)
class AdaptiveConfig:
    """`rollout.adaptive`: fewer attempts at tasks whose rewards are all equal, and more at hard ones."""

    enable: bool
    trial_n: Annotated[int, Rule("at least 2, so that rewards can differ", lambda x: x >= 2)]
    max_n: Count | None
    max_rest: Natural


@dataclass(frozen=True)
class SpeculativeConfig:
    """`rollout.speculative`: how vLLM drafts tokens, which the policy then checks in one pass."""

    method: Literal["ngram", "draft_model", "mtp"] | None
    num_tokens: Count
    draft_path: str | None


@dataclass(frozen=True)
class RolloutConfig:
    """`rollout`: the inference engines, how they sample training episodes, and how stale those may be.

    A `max_staleness` of 0 is synchronous training. Above 0, the engines go on sampling while the actor learns.
    """

    name: str
    n: Count
    # vLLM raises a lower temperature to 0.01, and the trainer would then differ from it.
    temperature: Annotated[float, Rule("at least 0.01, so that a group's episodes differ", lambda x: x >= 0.01)]
    top_p: Share
    top_k: CountOrOff
    candidate_replay: bool
    candidate_cap: Count
    enable_rollout_routing_replay: bool
    max_staleness: Natural
    late_policy: Literal["wait", "drop"]
    n_devices: Count | None
    tensor_model_parallel_size: Count
    gpu_memory_utilization: Share
    max_num_seqs: Count
    sync_bucket_mb: Positive
    quantization: Literal["fp8"] | None
    kv_offload_gib: NonNegative
    adaptive: AdaptiveConfig
    speculative: SpeculativeConfig
    engine_kwargs: dict[str, Any]
    dispatch: DispatchConfig
    val_kwargs: ValidationConfig

    @property
    def truncates(self) -> bool:
        """Whether top-p or top-k removes tokens from the distribution that is sampled."""
        return self.top_p < 1 or self.top_k > 0

    @property
    def records_candidates(self) -> bool:
        """Whether the engines record the tokens that were left, for the trainer to normalise over the same ones."""
        return self.candidate_replay and self.truncates

    @property
    def vllm_only_keys(self) -> list[str]:
        """The keys that are set to something which only vLLM can do."""
        is_set = {
            "rollout.tensor_model_parallel_size above 1": self.tensor_model_parallel_size > 1,
            "rollout.quantization": self.quantization,
            "rollout.kv_offload_gib": self.kv_offload_gib,
            "rollout.speculative.method": self.speculative.method,
        }
        return [key for key, value in is_set.items() if value]


@dataclass(frozen=True)
class UserConfig:
    """`agent.user`: the model that plays the user, in an environment that takes one. By default it is the policy."""

    base_url: str | None
    model: str | None
    api_key_env: str
    temperature: NonNegative
    max_tokens: Count
    timeout_s: Positive


@dataclass(frozen=True)
class AgentConfig:
    """`agent`: how an episode is played, with its environment, tools and harness, and its limits of turns and time."""

    env: str | None
    env_kwargs: dict[str, Any]
    tools: list[str]
    harness: list[str]
    val_harness: list[str]
    command: str | None
    sandbox: SandboxName
    max_turns: Count | None
    max_turn_tokens: Count | None
    max_turn_calls: Count | None
    max_observation_chars: Count | None
    timeout_s: Positive | None
    tool_timeout_s: Positive
    setup_timeout_s: Positive
    max_concurrent: Count | None
    num_workers: Count
    user: UserConfig

    @property
    def is_plain(self) -> bool:
        """Whether an episode is one reply to the task's prompt, and nothing else."""
        return not (self.env or self.tools or self.harness or self.val_harness or self.command)


@dataclass(frozen=True)
class KubernetesConfig:
    """`sandbox.kubernetes`: where a sandbox's pod may run, and how it gets its image."""

    image_pull_secrets: list[str]
    node_selector: dict[str, Any]
    tolerations: list[dict[str, Any]]


@dataclass(frozen=True)
class SandboxConfig:
    """`sandbox`: what the model's commands can see and use. `agent.sandbox` chooses the kind of sandbox."""

    image: str | None
    python_image: str
    mounts: list[str]
    variables: dict[str, Any]
    memory_mb: Positive
    disk_mb: Positive
    max_processes: Count
    max_output_mb: Annotated[float, Rule("above 0 and at most 64", lambda x: 0 < x <= 64)]
    cpus: Positive
    network: bool | None
    namespace: str
    kubernetes: KubernetesConfig


@dataclass(frozen=True)
class MuownConfig:
    """`actor.optim.muown`: the Muown optimizer, which orthogonalises the updates of the hidden weight matrices."""

    momentum: BelowOne
    newton_schulz_steps: Count
    scale: Positive


@dataclass(frozen=True)
class OptimizerConfig:
    """`actor.optim`: the optimizer and the schedule of its learning rate."""

    name: Literal["adamw", "muown"]
    lr: NonNegative
    lr_warmup_steps: Natural
    lr_warmup_steps_ratio: Fraction
    lr_scheduler_type: Schedule
    min_lr_ratio: Fraction
    betas: Annotated[list[BelowOne], Rule("two numbers", lambda x: len(x) == 2)]
    eps: Positive
    weight_decay: NonNegative
    muown: MuownConfig


@dataclass(frozen=True)
class RetuneConfig:
    """`actor.policy_loss.retune`: moves the default loss's ratio bounds to keep the entropy near a target."""

    enable: bool
    target_entropy: Positive | None
    smoothing: BelowOne
    dead_zone: Fraction
    rate: Positive
    limit: BelowOne


@dataclass(frozen=True)
class PolicyLossConfig:
    """`actor.policy_loss`: which loss is used, built in or a plug-in, and its settings."""

    loss_mode: str
    kwargs: dict[str, Any]
    positive_bounds: Bounds
    negative_bounds: Bounds
    retune: RetuneConfig


@dataclass(frozen=True)
class FsdpConfig:
    """`actor.fsdp_config`: how the model is sharded over ranks, and what waits in CPU memory."""

    offload_policy: bool
    param_offload: bool
    optimizer_offload: bool
    fsdp_size: CountOrOff


@dataclass(frozen=True)
class ActorConfig:
    """`actor`: how the policy is trained, with its loss, its optimizer and the cutting of a batch.

    The mini-batch size changes what is learned. The tokens of a micro-batch and the parallel sizes do not.
    """

    n_devices: Count | None
    optim: OptimizerConfig
    grad_clip: Positive
    max_nonfinite_steps: Count
    loss_agg_mode: AggregationMode
    loss_scale_factor: Positive | None
    policy_loss: PolicyLossConfig
    clip_ratio_low: NonNegative
    clip_ratio_high: NonNegative
    clip_ratio_c: Annotated[float, Rule("above 1", lambda x: x > 1)] | None
    kl_loss_coef: NonNegative
    kl_loss_type: KlEstimator
    entropy_coeff: float
    ppo_mini_batch_size: Count | None
    ppo_epochs: Count
    ppo_max_token_len_per_gpu: Count | None
    context_parallel_size: Count
    expert_parallel_size: Count
    logits_chunk_mb: Positive
    use_torch_compile: bool
    freeze_router: bool
    restore_router: bool
    expert_format: Literal["mxfp4"] | None
    fsdp_config: FsdpConfig


@dataclass(frozen=True)
class ReferenceConfig:
    """`ref`: the devices of the frozen models, which are the reference for the KL term and the teachers."""

    n_devices: Count | None


@dataclass(frozen=True)
class CriticModelConfig:
    """`critic.model`: the language model that the critic starts from."""

    path: str | None


@dataclass(frozen=True)
class CriticOptimizerConfig:
    """`critic.optim`: the settings in which the critic's optimizer differs from the actor's."""

    lr: NonNegative
    lr_warmup_steps: Natural
    lr_warmup_steps_ratio: Fraction
    lr_scheduler_type: Schedule
    min_lr_ratio: Fraction


@dataclass(frozen=True)
class CriticConfig:
    """`critic`: the value model of PPO. It takes the actor's settings for whatever is not here."""

    model: CriticModelConfig
    optim: CriticOptimizerConfig
    grad_clip: Positive
    ppo_epochs: Count | None
    cliprange_value: Positive | None


@dataclass(frozen=True)
class DistillConfig:
    """`distill`: on-policy distillation, where a teacher's log-probs give each sampled token an advantage."""

    teacher: str | None
    teacher_by_source: dict[str, Any]
    outcome_coef: NonNegative
    prefixes: bool

    @property
    def teachers(self) -> list[str]:
        return [self.teacher] if self.teacher else list(self.teacher_by_source.values())

    def teacher_of(self, source: str) -> str | None:
        """Return the teacher of a task's source. For the name of all tasks together, one stands for the rest."""
        teacher: str | None = self.teacher_by_source.get(source)
        return teacher or next(iter(self.teachers), None)

    @property
    def ignores_reward(self) -> bool:
        """Whether the teacher is the only training signal."""
        return bool(self.teachers) and not self.outcome_coef


@dataclass(frozen=True)
class FilterConfig:
    """`algorithm.filter_groups`: which groups are replaced by a new draw, such as those with equal rewards."""

    enable: bool
    fn: str
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class LengthPenaltyConfig:
    """`algorithm.length_penalty`: lowers the reward of a pass that is longer than its group's other passes."""

    enable: bool
    measures: Annotated[list[Literal["output_tokens", "input_tokens", "turns"]], Rule("at least one measure", bool)]
    min_pass_rate: BelowOne
    quantile: Fraction
    max_penalty: Positive
    tolerance: NonNegative
    saturation: Positive
    exponent: Positive


@dataclass(frozen=True)
class OverlongPenaltyConfig:
    """`algorithm.overlong_penalty`: DAPO's penalty on an episode that comes close to data.max_response_length."""

    buffer_tokens: Natural
    factor: Positive


@dataclass(frozen=True)
class SamplerCorrectionConfig:
    """`algorithm.sampler_correction`: how the loss allows for the difference between the sampler and the trainer."""

    level: Literal["token", "sequence"]
    cap: AtLeastOne | None
    bounds: Bounds | None
    normalise: bool
    bypass: bool
    reject: dict[str, Any]


@dataclass(frozen=True)
class RulesConfig:
    """`algorithm.penalties.rules`: what is done to a turn with each kind of fault.

    `monitor` only counts it, `mask` takes the turn out of the loss, `shape` rescales its advantage, and `early_stop`
    ends the episode with the lowest reward.
    """

    malformed_call: Strategy
    unknown_tool: Strategy
    bad_arguments: Strategy
    broken_markup: Strategy
    garbled: Strategy
    repetition: Strategy
    overlong: Strategy


@dataclass(frozen=True)
class RepetitionConfig:
    """`algorithm.penalties.repetition`: when repeated tool calls or repeated tokens count as a fault."""

    turns: Annotated[int, Rule("at least 2", lambda x: x >= 2)]
    ngram: Count
    share: Share


@dataclass(frozen=True)
class SegmentPenaltyConfig:
    """`algorithm.penalties.segment`: how far the strategy `shape` rescales the advantages of turns."""

    negative_factor: AtLeastOne
    max_scale: AtLeastOne
    min_scale: Share


@dataclass(frozen=True)
class PenaltiesConfig:
    """`algorithm.penalties`: rules that find faults in single turns, such as a malformed tool call."""

    rules: RulesConfig
    repetition: RepetitionConfig
    segment: SegmentPenaltyConfig


@dataclass(frozen=True)
class AlgorithmConfig:
    """`algorithm`: how rewards become advantages, and which groups are trained on."""

    adv_estimator: str
    adv_kwargs: dict[str, Any]
    gamma: Fraction
    lam: Fraction
    norm_adv_by_std_in_grpo: bool
    kl_reward_coef: NonNegative
    kl_penalty: KlEstimator
    teacher_clip: Positive | None
    sampler_correction: SamplerCorrectionConfig
    filter_groups: FilterConfig
    max_rejected_groups: Count | None
    length_penalty: LengthPenaltyConfig
    overlong_penalty: OverlongPenaltyConfig
    penalties: PenaltiesConfig


@dataclass(frozen=True)
class RewardModelConfig:
    """`reward.model`: the classifier that scores replies under `reward.fn=model`."""

    path: str | None
    device: Literal["cpu", "cuda"]


@dataclass(frozen=True)
class JudgeConfig:
    """`reward.judge`: the language model that the graders ask, behind an OpenAI-compatible endpoint."""

    base_url: str | None
    model: str | None
    api_key_env: str
    max_concurrent: Count
    timeout_s: Positive
    max_retries: Natural
    outage_timeout_s: Positive
    max_tokens: Count
    temperature: NonNegative | None
    max_chars: Count


@dataclass(frozen=True)
class GrsConfig:
    """`reward.grs`: rubric rewards (GRS). The judge scores episodes against rubrics written for their task."""

    rubrics: str | None
    min_pass_rate: Fraction


@dataclass(frozen=True)
class GarConfig:
    """`reward.gar`: advantage redistribution (GAR). A group's better passes get more advantage, and hacks none."""

    enable: bool
    ranker: str | None
    max_scale: AtLeastOne
    weights: Annotated[list[NonNegative], Rule("five numbers", lambda x: len(x) == 5)]
    first_tier: Share
    second_tier: Annotated[list[Share], Rule("[best, worst]", lambda x: len(x) == 2 and x[0] >= x[1])]
    third_tier: Share


@dataclass(frozen=True)
class RewardConfig:
    """`reward`: the functions that score each episode, and the graders that then look at its whole group."""

    fn: str | tuple[str, ...] | None
    weights: list[float]
    kwargs: dict[str, Any]
    num_workers: Count
    max_concurrent: Count
    timeout_s: Positive
    timeout_score: float | None
    pass_score: Positive
    model: RewardModelConfig
    judge: JudgeConfig
    grs: GrsConfig
    gar: GarConfig

    @property
    def functions(self) -> dict[str, str]:
        """Each function of `fn` by its name, which is NAME of FILE.py:NAME. A repeated one is NAME_2, and so on."""
        specs = (self.fn,) if isinstance(self.fn, str) else self.fn or ()
        functions: dict[str, str] = {}
        for spec in filter(None, specs):
            name = spec.rpartition(":")[2]
            candidates = [name, *(f"{name}_{number}" for number in range(2, len(specs) + 1))]
            unused = next(candidate for candidate in candidates if candidate not in functions)
            functions[unused] = spec
        return functions

    def map_functions(self, change: Callable[[str], str]) -> "RewardConfig":
        """Return the section with `change` applied to each function of `fn`."""
        if isinstance(self.fn, tuple):
            return replace(self, fn=tuple(map(change, self.fn)))
        return replace(self, fn=self.fn and change(self.fn))

    @property
    def has_graders(self) -> bool:
        """Whether groups are graded as a whole, by ranking or by rubrics, once their episodes are scored."""
        return self.gar.enable or bool(self.grs.rubrics)


@dataclass(frozen=True)
class SourceConfig:
    """`data.sources.NAME`: one source of a mix. config/sources.py has filled in what the user left out.

    Code that reads, plays or scores tasks takes a SourceSpec instead, which a run without a mix has too.
    """

    files: list[str]
    val_files: list[str]
    weight: NonNegative
    max_groups: Count | None
    task_kwargs: dict[str, Any]
    val_fraction: BelowOne
    prompt_key: str
    answer_key: str | None
    max_prompt_length: Count
    max_response_length: Count
    agent: AgentConfig
    sandbox: SandboxConfig
    reward: RewardConfig
    distill: DistillConfig


SOURCE_SECTIONS = ("agent", "sandbox", "reward", "distill")
SOURCE_DATA_KEYS = (
    "task_kwargs",
    "val_fraction",
    "prompt_key",
    "answer_key",
    "max_prompt_length",
    "max_response_length",
)


@dataclass(frozen=True)
class SourceSpec:
    """How the tasks of one source are read, played and scored. It is derived from the keys, and is not one itself."""

    name: str | None  # None for the tasks that take the top-level keys
    batch_source: Literal["rollouts", "prefixes", "transcripts"]  # see agent/batch_sources.py
    data: TaskDataConfig
    agent: AgentConfig
    sandbox: SandboxConfig
    reward: RewardConfig
    distill: DistillConfig

    @property
    def needs_reward(self) -> bool:
        """Whether this source's episodes must be scored, for training or for validation."""
        if self.batch_source == "transcripts":
            return False
        is_validated = bool(self.data.val_files or self.data.val_fraction)
        return is_validated or not self.distill.ignores_reward


@dataclass(frozen=True)
class MixerConfig:
    """`mixer`: which source the next task is drawn from, and what happens if a source yields no groups."""

    oversampling: NonNegative
    deficit_weight: BelowOne
    memory_steps: Positive
    min_acceptance: Share
    retire_after: Count | None
    on_starved: Literal["stop", "skip"]
    starved_after_s: Positive | None
    replay: bool
    replay_dir: str | None


@dataclass(frozen=True)
class TrainerConfig:
    """`trainer`: the run as a whole, with its machines, length, checkpoints, validation, logs and recovery."""

    placement: Literal["colocated", "split"]
    nnodes: Count
    n_gpus_per_node: Natural | None
    device_memory_gib: Positive | None
    host_memory_gib: Positive | None
    require_fit: bool
    total_training_steps: Count | None
    total_epochs: Count
    save_freq: CountOrOff
    save_interval_s: Positive | None
    max_actor_ckpt_to_keep: Count | None
    best_metric: str | None
    test_freq: CountOrOff
    val_before_train: bool
    project_name: str
    experiment_name: str | None
    run_dir: str | None
    resume_allow_changes: bool
    resume_from_path: str | None
    init_from: str | None
    critic_warmup: Natural
    seed: int
    logger: list[str]
    stall_timeout_s: Positive
    max_restarts: Natural
    node_wait_s: NonNegative
    max_failure_rate: Fraction
    shutdown_timeout_s: Positive
    logged_tokens: Natural
    logged_image_mb: NonNegative
    profile_steps: list[Count] | None
    debug: bool

    @property
    def saves(self) -> bool:
        """Whether the run writes checkpoints."""
        return self.save_freq > 0 or self.save_interval_s is not None


@dataclass(frozen=True)
class EvalConfig:
    """`eval`: for the commands that play a model without training it."""

    base_url: str | None
    api_key_env: str
    sft_file: str | None


@dataclass(frozen=True)
class AuditConfig:
    """`audit`: how `verl-lite audit` checks tasks and their rewards."""

    out: str | None
    reruns: Count
    review_attempts: Natural
    hack_attempts: Natural
    hack_rounds: Count
    sft_file: str | None
    mixed_attempts: Natural
    mutants: Natural
    max_episodes: Count


@dataclass(frozen=True)
class SynthConfig:
    """`synth`: what `verl-lite synth` makes tasks from, and where it puts them."""

    path: Literal["feature", "history", "request", "spec", "long-horizon", "general"]
    repo: str | None
    input: str | None
    issues: str | None
    out: str | None
    test_command: str | None
    limit: Count | None
    rounds: Count
    tasks_per_input: Count
    num_workers: Count | None
    harbor: bool


@dataclass(frozen=True)
class Config:
    """All the settings of a run. It is frozen: `dataclasses.replace` or `planned.with_values` make a changed copy.

    The agent, sandbox, reward and distill sections may differ between the sources of a mix, so read them through
    `source_spec`. What the training method needs, such as a critic, is answered by `algo.method.Method`.
    """

    model: ModelConfig
    data: DataConfig
    mixer: MixerConfig
    rollout: RolloutConfig
    agent: AgentConfig
    sandbox: SandboxConfig
    actor: ActorConfig
    ref: ReferenceConfig
    critic: CriticConfig
    distill: DistillConfig
    algorithm: AlgorithmConfig
    reward: RewardConfig
    trainer: TrainerConfig
    eval: EvalConfig
    audit: AuditConfig
    synth: SynthConfig
    # The keys that the user left to the memory plan. This field is not a key itself.
    unset: frozenset[str] = field(default=frozenset(), compare=False)

    @property
    def batch_source(self) -> Literal["rollouts", "transcripts"]:
        """Where the run's episodes come from: data.batch_source, with `auto` decided by the loss."""
        if self.data.batch_source != "auto":
            return self.data.batch_source
        return "transcripts" if self.actor.policy_loss.loss_mode == "sft" else "rollouts"

    @property
    def teachers(self) -> list[str]:
        """The teachers of the sources that are trained on."""
        teachers = {path for name in self.weights for path in self.source_spec(name).distill.teachers}
        return sorted(teachers)

    def for_model(self, path: str) -> "Config":
        """Return the config of a teacher or a critic, which has nothing to match in the engines."""
        actor = replace(self.actor, expert_format=None, restore_router=False)
        rollout = replace(self.rollout, enable_rollout_routing_replay=False)
        return replace(self, model=replace(self.model, path=path, lora_adapter_path=None), actor=actor, rollout=rollout)

    def for_critic(self) -> "Config":
        """Return a config that has the critic's settings in the place of the actor's."""
        critic = self.critic
        config = self.for_model(critic.model.path or self.model.path)
        optim = replace(self.actor.optim, name="adamw", **asdict(critic.optim))
        epochs = critic.ppo_epochs or self.actor.ppo_epochs
        return replace(config, actor=replace(config.actor, optim=optim, grad_clip=critic.grad_clip, ppo_epochs=epochs))

    @property
    def rewards(self) -> list[RewardConfig]:
        """The reward section of each source."""
        return [source.reward for source in self.source_specs.values()]

    @property
    def has_agents(self) -> bool:
        """Whether any source's episodes are more than a single reply."""
        return not all(source.agent.is_plain for source in self.source_specs.values())

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each source that is trained on. All of data.train_files is one, whatever its data_source."""
        weights = {name: source.weight for name, source in self.data.sources.items() if source.weight}
        return weights or {UNMIXED: 1.0}

    def mixed_as(self, source: str) -> str:
        """Return the name under which a training task's source appears in `weights`."""
        return source if self.data.sources else UNMIXED

    @functools.cached_property
    def source_specs(self) -> dict[str | None, SourceSpec]:
        """Each source by its name. Under None are the top-level keys, if any tasks are played with them."""
        specs: dict[str | None, SourceSpec] = {name: self._spec_of(name) for name in self.data.sources}
        if not specs or self.data.val_files:
            specs[None] = self.top_level_spec
        return specs

    @functools.cached_property
    def top_level_spec(self) -> SourceSpec:
        """The spec of the tasks that belong to no source of a mix."""
        return self._spec_of(None)

    def source_spec(self, source: str) -> SourceSpec:
        """Return the spec of a task's source. A name that is not in the mix gets the top-level keys."""
        return self.source_specs.get(source) or self.top_level_spec

    def _spec_of(self, name: str | None) -> SourceSpec:
        data = TaskDataConfig(**{key.name: getattr(self.data, key.name) for key in fields(TaskDataConfig)})
        sections: Config | SourceConfig = self
        if name is not None:
            source = self.data.sources[name]
            data_keys = {key: getattr(source, key) for key in (*SOURCE_DATA_KEYS, "val_files")}
            data = replace(data, train_files=source.files, default_source=name, **data_keys)
            sections = source
        has_prefixes = sections.distill.prefixes and self.batch_source == "rollouts"
        return SourceSpec(
            name=name,
            batch_source="prefixes" if has_prefixes else self.batch_source,
            data=data,
            agent=sections.agent,
            sandbox=sections.sandbox,
            reward=sections.reward,
            distill=sections.distill,
        )
