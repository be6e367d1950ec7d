"""What a run knows before any worker starts, and keeps across restarts."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from verl_lite.agent.spec import AgentSpecs
from verl_lite.algo.method import Method
from verl_lite.chat.template import ChatTemplate
from verl_lite.config.schema import Config
from verl_lite.core.errors import RunError, UsageError
from verl_lite.core.task import Task
from verl_lite.data.dataset import Dataset
from verl_lite.metrics.trackers.plugin import load_trackers
from verl_lite.models.experts import count_experts
from verl_lite.models.loading import read_architecture
from verl_lite.preflight.best_metric import check_best_metric
from verl_lite.preflight.memory.hardware import Hardware
from verl_lite.preflight.memory.job import PlannedJob, ProfileCache
from verl_lite.preflight.memory.plan import MemoryPlan
from verl_lite.preflight.method_checks import refuse_loss_mismatches
from verl_lite.preflight.plugin_trials import try_plugins
from verl_lite.preflight.run_checks import check_models, check_rubrics, check_teachers
from verl_lite.preflight.settings.checks import for_dense_model
from verl_lite.preflight.settings.reward_checks import refuse_idle_judge
from verl_lite.preflight.workload import Workload, load_workload
from verl_lite.rollout.protocol import EngineName, Request, Sampling
from verl_lite.rollout.selection import Build, choose_engine
from verl_lite.storage.catalog import Checkpoints, PendingSave
from verl_lite.storage.checksums import StoredFile
from verl_lite.storage.group_store import GroupStore
from verl_lite.storage.identity import fingerprints, origin_of
from verl_lite.storage.importing import check_import
from verl_lite.storage.locate import open_checkpoint
from verl_lite.storage.lock import FolderLock
from verl_lite.storage.manifest import Manifest, Origin
from verl_lite.storage.objective import FILE_OF, objective_changes, objective_of
from verl_lite.storage.resume import Start, find_start, require_same_model
from verl_lite.storage.run_folder import RunFolder

_PROBE_PROMPT_TOKENS = 256
_PROBE_PROMPT = [{"role": "user", "content": "Count from one to ten."}]  # for a task without one
_PROBE_RESPONSE_TOKENS = 8
_PLUGIN_KEY_ENDINGS = (".loss_mode", ".adv_estimator", ".fn", ".ranker", ".env", ".tools")


@dataclass(frozen=True)
class Run:
    """The checked config, the tasks and the folder of one training run. `prepare` makes it."""

    config: Config
    method: Method  # Its own config is from before the memory plan, which changes nothing that a method reads.
    plugin_report: list[str]  # what each of the user's plug-ins did on a small input
    workload: Workload
    total_steps: int
    probe: Request  # a short request, on which the engines and the trainer are compared before training
    harnesses: dict[str, int]  # how many harnesses each source is trained under
    held_out_harnesses: dict[str | None, set[str]]  # for each source, the names of those that only validation uses
    scored_together: set[str | None]  # the sources whose environment compares the episodes of a group
    folder: RunFolder
    lock: FolderLock
    origin: Origin
    fingerprints: dict[str, str]  # by source, what a stored group must match to be reused; empty without mixer.replay
    first_groups: GroupStore | None  # mixer.replay_dir, where runs share the groups of their first step
    initial_url: str | None  # where the weights of trainer.init_from are
    initial_files: list[StoredFile]  # the large files among those weights, which the ranks verify
    profiles: ProfileCache = field(default_factory=ProfileCache)  # of the run's models, for the memory plan

    @property
    def dataset(self) -> Dataset:
        return self.workload.dataset

    def choose_engine(self, on_gpu: bool, build: Build | None) -> tuple[EngineName, str | None]:
        """Return the engine, and the reason if `rollout.name=auto` passes vLLM over."""
        model = self.config.model
        return choose_engine(
            self.config.rollout,
            on_gpu,
            build,
            trained=model,
            served=model,
        )

    def plan_memory(self, hardware: Hardware, engine: EngineName) -> MemoryPlan:
        """Return how the run would use the memory of this hardware."""
        job = PlannedJob(self.config, self.workload.limits, engine, self.profiles, self.workload.engine_len)
        return MemoryPlan.make(job, hardware)

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder)

    def create_folders(self) -> None:
        self.folder.create()
        if self.first_groups:
            self.first_groups.folder.create()

    def require_unedited_plugins(self) -> None:
        """Raise RunError if workers that start now would load other code than the run began with."""
        changes = objective_changes(self.origin.objective, objective_of(self.config))
        edited = [name for name in changes if name.startswith(FILE_OF) and name.endswith(_PLUGIN_KEY_ENDINGS)]
        if edited:
            raise RunError(
                f"{edited[0]} was edited during the run, so new workers would train another objective. To go on from "
                "the last checkpoint, undo the edit or add trainer.resume_allow_changes=true, and run the command again"
            )

    def find_start(self) -> Start:
        """Return where the run starts: at its folder's latest checkpoint, or at step 0."""
        return find_start(self.checkpoints, self.origin, allow_changes=self.config.trainer.resume_allow_changes)

    def validates_at(self, step: int) -> bool:
        """Return whether validation runs after this step. Step 0 is before training."""
        trainer = self.config.trainer
        if not self.dataset.validation:
            return False
        if step == 0:
            return trainer.val_before_train
        return trainer.test_freq > 0 and (step % trainer.test_freq == 0 or step == self.total_steps)

    def owes_validation(self, start: Start) -> bool:
        """Return whether a signal or a fault cut short the validation of the step that the run resumes from."""
        if not (start.step and self.validates_at(start.step)):
            return False
        recorded = self.folder.metrics_of(start.step)
        return bool(recorded) and not any(name.startswith("val-") for name in recorded)

    def is_done(self, start: Start) -> bool:
        """Return whether the checkpoint leaves nothing to train or to validate."""
        return start.step > self.total_steps or (start.step == self.total_steps and not self.owes_validation(start))

    def group_store(self, of: Manifest | PendingSave) -> GroupStore:
        """Return the store of the groups that a checkpoint has, or that a save is writing."""
        return GroupStore(self.folder, self.checkpoints.groups(of), self.fingerprints)

    def stored_groups(self, manifest: Manifest) -> list[str]:
        """Return the names of the checkpoint's groups that this run may use."""
        group_store = self.group_store(manifest)
        names = group_store.names()
        if manifest.format_version == 1 and self.fingerprints:
            # A default has changed since format 1, so the same settings may have had another fingerprint then.
            initial = self.origin.identity["trainer.init_from"]
            earlier = fingerprints(self.config, self.dataset.train, initial, format_version=1)
            return sorted({*names, *replace(group_store, fingerprints=earlier).names()})
        return names


def prepare(config: Config) -> Run:
    """Load the tasks and check the run, from the cheapest check to the dearest. Nothing is written."""
    load_trackers(config.trainer.logger)  # This checks their signatures, and constructs none.
    chat = ChatTemplate(config.model, config.data.apply_chat_template_kwargs)
    if not count_experts(read_architecture(config.model)):
        config = for_dense_model(config)
    method = Method(config)
    refuse_loss_mismatches(method)
    plugin_report = try_plugins(method)

    agent_specs = AgentSpecs(config)
    if not agent_specs.any_asks_judge:
        refuse_idle_judge(config.rewards)
    workload = load_workload(agent_specs, chat, training=True)
    tasks = workload.dataset.train
    total_steps = _count_steps(config, tasks)
    if any(step > total_steps for step in config.trainer.profile_steps or []):
        raise UsageError(f"trainer.profile_steps has a step after the run's last, which is {total_steps}")
    check_best_metric(config, workload.dataset.validation)
    check_rubrics(config, tasks)
    check_teachers(config, tasks)
    probe = _probe_request(config, chat, tasks[0])
    harnesses = {
        name: len(agent_specs.by_source[config.source_spec(name).name].training_harnesses) for name in config.weights
    }
    check_models(config, workload.max_model_len)

    reply_format = _reply_format(config, chat, tasks)
    initial_url = None
    initial_files = []
    if config.trainer.init_from:
        checkpoints, initial = open_checkpoint(config.trainer.init_from, "trainer.init_from")
        origin = origin_of(config, workload.dataset, initial, reply_format)
        require_same_model(initial.origin, origin)
        initial_url = checkpoints.weights_url(initial.step)
        initial_files = checkpoints.large_files(initial, ["actor"])
    else:
        origin = origin_of(config, workload.dataset, initial=None, reply_format=reply_format)

    assert config.trainer.run_dir is not None
    folder = RunFolder(config.trainer.run_dir)
    if config.trainer.resume_from_path:
        check_import(folder, config.trainer.resume_from_path, origin, allow_changes=config.trainer.resume_allow_changes)
    digests = fingerprints(config, tasks, origin.identity["trainer.init_from"]) if config.mixer.replay else {}
    first_groups = None
    if config.mixer.replay_dir:
        replay_folder = RunFolder(config.mixer.replay_dir, "mixer.replay_dir")
        first_groups = GroupStore(replay_folder, prefix="", fingerprints=digests)

    return Run(
        config=config,
        method=method,
        plugin_report=plugin_report,
        workload=workload,
        total_steps=total_steps,
        probe=probe,
        harnesses=harnesses,
        held_out_harnesses={name: spec.held_out_harness_names for name, spec in agent_specs.by_source.items()},
        scored_together={name for name, spec in agent_specs.by_source.items() if spec.scores_groups},
        folder=folder,
        lock=FolderLock(folder),
        origin=origin,
        fingerprints=digests,
        first_groups=first_groups,
        initial_url=initial_url,
        initial_files=initial_files,
    )


def drawn_from(config: Config, tasks: list[Task]) -> list[Task]:
    """Return the training tasks that batches are drawn from, which leaves out any source with a weight of 0."""
    weights = config.weights
    return [task for task in tasks if config.mixed_as(task.source) in weights]


def _reply_format(config: Config, chat: ChatTemplate, tasks: list[Task]) -> str:
    """Return the name of the model family's own format, or nothing if it makes no difference to this run's episodes."""
    if not chat.family:
        return ""
    may_call_tools = config.has_agents or any(task.tools for task in tasks)
    return chat.family.format.name if may_call_tools or "reasoning" in chat.family.format.fields else ""


def _count_steps(config: Config, tasks: list[Task]) -> int:
    if config.trainer.total_training_steps:
        return config.trainer.total_training_steps
    prompts = config.trainer.total_epochs * len(drawn_from(config, tasks))
    return math.ceil(prompts / config.data.train_batch_size)


def _probe_request(config: Config, chat: ChatTemplate, task: Task) -> Request:
    """Return a request for a few tokens after the end of a task's prompt."""
    prompt = np.array(chat.render(task.prompt or _PROBE_PROMPT)[-_PROBE_PROMPT_TOKENS:], np.int32)
    max_tokens = min(_PROBE_RESPONSE_TOKENS, config.source_spec(task.source).data.max_response_length)
    return Request(prompt, max_tokens, (), Sampling.for_training(config), seed=0)
