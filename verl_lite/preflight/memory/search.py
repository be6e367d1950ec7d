"""Finds the fastest settings with which a job fits its hardware."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from verl_lite.config import planned
from verl_lite.config.parallel import ParallelSizes
from verl_lite.core.errors import UsageError
from verl_lite.learner.model import DEFAULT_MICRO_BATCH_TOKENS
from verl_lite.preflight.memory.hardware import Hardware
from verl_lite.preflight.memory.job import PlannedJob
from verl_lite.preflight.memory.settings import SharingSettings, UpdateSettings, options
from verl_lite.preflight.memory.speed import seconds_a_token
from verl_lite.preflight.memory.usage import UPDATE, MemoryUsage
from verl_lite.schedule.layout import DeviceLayout, plan_layout

_GPU_TOKENS = (1024, 2048, 4096, 6144, 8192, 12_288, 16_384, 24_576, 32_768)
_TILE_TOKENS = 4096
_GPU_LOGITS_CHUNKS_MB = (256.0, 1024.0, 4096.0)
_SHORTEST_SLICE = 1024  # Context parallelism leaves a rank at least so many tokens of the longest row.
# When even the best way of sharing leaves less cache than the episodes could fill, this share of its cache will do.
_ENOUGH_CACHE = 0.75


class SettingsSearch:
    """Tries the values of the keys that the user left unset, from the fastest to the leanest."""

    def __init__(self, job: PlannedJob, hardware: Hardware) -> None:
        self._job = job
        self._config = job.config
        self._hardware = hardware
        self._gpus = hardware.nnodes * hardware.gpus_per_node
        self._layout = functools.cache(self._lay_out)
        self._mistakes: list[UsageError] = []

    def best(self) -> MemoryUsage:
        """Return the fastest settings that fit or, if there are none, those that come closest."""
        misses: list[MemoryUsage] = []
        for placement in self._placements():
            cramped: list[MemoryUsage] = []  # These fit, and leave the engines less cache than a leaner update might.
            for update in self._worth_trying(placement):
                usages = list(self._usages(placement, update))
                fitting = [usage for usage in usages if not usage.shortages]
                enough = _enough_cache(usages) if fitting else 0
                for usage in fitting:
                    if usage.cache_tokens_a_gpu >= enough:
                        return usage
                cramped += fitting
                misses += usages
            if cramped:
                return max(cramped, key=lambda usage: usage.cache_tokens_a_gpu)
        if not misses:  # The user's own values allow no layout.
            raise self._mistakes[0]
        return min(misses, key=_shortfall)

    def _worth_trying(self, placement: str) -> Iterator[UpdateSettings]:
        """Yield the settings of the update, the fastest first.

        Those whose update alone overflows a GPU are skipped, except for those that overflow it least.
        """
        too_large = {}
        for update in self._updates(placement):
            usage = next(self._usages(placement, update))
            peak = usage.actor.update_peak
            if self._hardware.on_gpu and peak > usage.gpu_room:
                too_large[update] = peak
            else:
                yield update
        if too_large:
            yield min(too_large, key=too_large.__getitem__)

    def _placements(self) -> list[str]:
        """Return the placements to try. Colocated comes first, since all its GPUs work in both phases."""
        can_split = self._hardware.on_gpu and self._job.method.needs_engines
        return options(self._config, planned.PLACEMENT, ["colocated", "split"] if can_split else ["colocated"])

    def _updates(self, placement: str) -> list[UpdateSettings]:
        """Return every sensible choice of the update's settings that has a layout, the fastest first."""
        config = self._config
        on_gpu = self._hardware.on_gpu
        on_gpu_only = [False, True] if on_gpu else [False]
        can_tile = all(model.has_dense_mlps for model in self._job.models) and self._job.longest > _TILE_TOKENS
        choices = itertools.product(  # These are in the order of the fields of UpdateSettings.
            options(config, planned.CHECKPOINTING, [False, True]),
            options(config, planned.MICRO_BATCH_TOKENS, self._micro_batch_sizes()),
            options(config, planned.LOGITS_CHUNK, list(_GPU_LOGITS_CHUNKS_MB) if on_gpu else [256.0]),
            options(config, planned.TILE_TOKENS, [0, _TILE_TOKENS] if can_tile else [0]),
            options(config, planned.ACTIVATION_OFFLOAD, on_gpu_only),
            options(config, planned.CONTEXT_PARALLEL, self._context_widths()),
            options(config, planned.EXPERT_PARALLEL, self._expert_widths()),
            options(config, planned.FSDP_SIZE, self._fsdp_sizes()),
            options(config, planned.OFFLOAD_POLICY, on_gpu_only),
        )
        candidates = [self._filling_the_room(UpdateSettings(*values)) for values in choices]
        times = {}
        for settings in dict.fromkeys(candidates):
            layouts = (self._layout_for(placement, width, settings) for width in self._tensor_widths())
            layout = next(filter(None, layouts), None)
            if layout and self._is_sensible(settings):
                times[settings] = seconds_a_token(self._job, settings, len(layout.actor), layout.gpus_per_node)
        return sorted(times, key=times.__getitem__)

    def _filling_the_room(self, settings: UpdateSettings) -> UpdateSettings:
        """Widen the micro-batch to the longest row. That needs its room anyway, so shorter rows may fill as much."""
        if self._hardware.on_gpu and planned.MICRO_BATCH_TOKENS in self._config.unset:
            return replace(settings, micro_batch_tokens=settings.tokens_on_a_rank(self._job.longest))
        return settings

    def _is_sensible(self, settings: UpdateSettings) -> bool:
        """Return False for offloading activations without checkpointing, unless the user set both that way.

        Offloading recomputes the layers too, so the plan chooses it only together with checkpointing.
        """
        if not settings.activation_offload or settings.checkpointing:
            return True
        return not {planned.CHECKPOINTING, planned.ACTIVATION_OFFLOAD} & self._config.unset

    def _micro_batch_sizes(self) -> list[int]:
        """Return the sizes to try, in tokens. None is much larger than a rank's share of an optimizer step."""
        if not self._hardware.on_gpu:
            return [DEFAULT_MICRO_BATCH_TOKENS["cpu"]]  # A CPU gains nothing from larger micro-batches.
        tokens_per_rank = self._job.rows_a_step * self._job.longest / self._gpus
        return [size for size in _GPU_TOKENS if size < 2 * tokens_per_rank] or [_GPU_TOKENS[0]]

    def _fsdp_sizes(self) -> list[int]:
        """Return the numbers of ranks to try for one copy of the model."""
        sizes = [-1]
        if self._hardware.on_gpu and self._hardware.nnodes > 1:
            sizes.append(self._hardware.gpus_per_node)  # A copy on each node keeps the gathering off the network.
        experts = self._job.actor.expert_count
        ranks = self._config.actor.n_devices or self._gpus
        if experts and ranks and experts % ranks:  # Split experts need a number of shards that divides them.
            sizes.append(math.gcd(experts, ranks))
        return sizes

    def _context_widths(self) -> list[int]:
        """Return the context-parallel sizes to try. Only the rows of a packed model can be split."""
        if not all(model.is_packable for model in self._job.models):
            return [1]
        return _powers_of_two(up_to=min(self._gpus, self._job.longest // _SHORTEST_SLICE))

    def _expert_widths(self) -> list[int]:
        """Return the expert-parallel sizes to try. They must divide the experts of every model that has any."""
        mixtures = [model for model in self._job.models if model.expert_count]
        if not self._job.actor.expert_count or not all(model.can_split_experts for model in mixtures):
            return [1]
        common_divisor = math.gcd(*(model.expert_count for model in mixtures))
        return [width for width in _powers_of_two(up_to=self._gpus) if common_divisor % width == 0]

    def _tensor_widths(self) -> list[int]:
        """Return the tensor-parallel sizes to try.

        Only vLLM spans GPUs. It deals the KV heads out evenly, or copies each to the same number of devices.
        """
        model = self._job.actor
        can_span_gpus = self._job.uses_vllm and self._job.method.needs_engines
        candidates = _powers_of_two(up_to=self._hardware.gpus_per_node) if can_span_gpus else [1]
        widths = [
            width
            for width in candidates
            if model.attention_heads % width == 0 and max(width, model.kv_heads) % min(width, model.kv_heads) == 0
        ]
        return options(self._config, planned.TENSOR_PARALLEL, widths)

    def _usages(self, placement: str, update: UpdateSettings) -> Iterator[MemoryUsage]:
        """Yield each way of sharing the GPUs, the cheapest first. Offloading costs less than tensor parallelism."""
        offloads = [False, True] if self._hardware.on_gpu else [False]
        for width in self._tensor_widths():
            layout = self._layout_for(placement, width, update)
            if not layout:
                continue
            for param_offload in options(self._config, planned.PARAM_OFFLOAD, offloads):
                for optimizer_offload in options(self._config, planned.OPTIMIZER_OFFLOAD, offloads):
                    sharing = SharingSettings(placement, optimizer_offload, param_offload, tensor_parallel=width)
                    yield MemoryUsage(self._job, self._hardware, layout, update, sharing)

    def _layout_for(self, placement: str, tensor_parallel: int, update: UpdateSettings) -> DeviceLayout | None:
        return self._layout(
            placement, tensor_parallel, update.context_parallel, update.expert_parallel, update.fsdp_size
        )

    def _lay_out(
        self, placement: str, tensor_parallel: int, context_parallel: int, expert_parallel: int, fsdp_size: int
    ) -> DeviceLayout | None:
        """Return where each pool's ranks go, or None if the pools cannot be divided that way."""
        values = {
            planned.PLACEMENT: placement,
            planned.TENSOR_PARALLEL: tensor_parallel,
            planned.CONTEXT_PARALLEL: context_parallel,
            planned.EXPERT_PARALLEL: expert_parallel,
            planned.FSDP_SIZE: fsdp_size,
            "trainer.nnodes": self._hardware.nnodes,
            "trainer.n_gpus_per_node": self._hardware.gpus_per_node,
        }
        nodes = [self._hardware.gpus_per_node] * self._hardware.nnodes
        try:
            config = planned.with_values(self._config, values)
            layout = plan_layout(config, nodes)
            for slots in filter(None, (layout.actor, layout.reference)):
                for model in self._job.models:
                    ParallelSizes.of(config.actor, len(slots)).require_equal_shares(model.expert_count)
        except UsageError as mistake:
            self._mistakes.append(mistake)
            return None
        return layout


def _powers_of_two(up_to: int) -> list[int]:
    """Return 1, 2, 4 and so on. The list always has 1."""
    return [2**exponent for exponent in range(max(1, up_to.bit_length()))]


def _enough_cache(usages: list[MemoryUsage]) -> float:
    """Return the tokens of KV cache that a GPU should have, given these ways of sharing it."""
    if not (usages[0].hardware.on_gpu and usages[0].layout.rollout):
        return 0
    # A way of sharing counts even if it leaves too little room for this update, since a leaner one may follow.
    possible = [usage for usage in usages if all(shortage.what == UPDATE for shortage in usage.shortages)]
    return min(usages[0].wanted_cache_tokens, _ENOUGH_CACHE * max(usage.cache_tokens_a_gpu for usage in possible))


def _shortfall(usage: MemoryUsage) -> float:
    """Return how much memory is missing, as a share of what there is. A node's bytes thus count less than a GPU's."""
    return sum(
        (shortage.needed - shortage.available) / max(shortage.available, usage.hardware.gpu_bytes)
        for shortage in usage.shortages
    )
