"""The few keys that the doctor takes."""

from collections.abc import Sequence

from verl_lite.config.keys import key_of
from verl_lite.config.planned import with_values
from verl_lite.config.schema import Config
from verl_lite.config.sources import map_sources, parse_config
from verl_lite.core.errors import UsageError
from verl_lite.core.plugins import locate_choice
from verl_lite.preflight.settings.agent_checks import locate_agent
from verl_lite.preflight.settings.compose import compose

KEYS = (
    *("rollout.name", "trainer.n_gpus_per_node", "agent.sandbox", "sandbox.image", "sandbox.namespace"),
    *("rollout.speculative.method", "rollout.kv_offload_gib", "rollout.quantization"),
)


def read_overrides(overrides: Sequence[str]) -> Config:
    """Return the default config with the overrides. Only the values of KEYS are read from it."""
    for override in overrides:
        key = key_of(override)
        if key not in KEYS:
            raise UsageError(
                f"doctor does not take {key}, since it checks this machine on a model and tasks of its own. "
                f"It takes {', '.join(KEYS)}. To check a job, use verl-lite check"
            )
    config = map_sources(parse_config(compose([*overrides, "model.path=unused"])), locate_agent)
    engine = locate_choice(config.rollout.name, "rollout.name", ("auto", "vllm", "torch"))
    return with_values(config, {"rollout.name": engine})
