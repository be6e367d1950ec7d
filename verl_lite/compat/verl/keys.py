"""What becomes of each key of verl 0.5 to 0.9 that we do not have under the same name.

A row's `keys` are patterns, with the shell's braces, the capitals of `_SHORTHAND`, and a last `*` for all that is
below. docs/reference/verl-keys.md shows this table.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from verl_lite.config.keys import VERL_PREFIX, enclosing_keys

MODEL = f"{VERL_PREFIX}model"
ACTOR = f"{VERL_PREFIX}actor"
ROLLOUT = f"{VERL_PREFIX}rollout"
REF = f"{VERL_PREFIX}ref"
TURNS = f"{ROLLOUT}.multi_turn"
_SHORTHAND = {
    "ROLES": "{ACTOR,critic}",
    "MODELS": "{MODEL,critic.model}",
    "FSDP": "{ACTOR.fsdp_config,REF.fsdp_config,critic.fsdp,critic.model.fsdp_config}",
    "REWARD_MODEL": "{reward_model,reward.reward_model}",
    "MODEL": MODEL,
    "ACTOR": ACTOR,
    "ROLLOUT": ROLLOUT,
    "REF": REF,
    "TURNS": TURNS,
}
_MANAGER = "Write it as a reward function"


@dataclass(frozen=True)
class Moved:
    """Keys whose value goes to our key `to`. Without `to`, ours has the same name without `actor_rollout_ref.`."""

    keys: str
    to: str | None = None
    values: Mapping[str, str] = field(default_factory=dict)  # verl's values that have another name here


@dataclass(frozen=True)
class Derived:
    """Keys that a function of rules.py reads together with others. If no rule takes one, it has no effect."""

    keys: str
    how: str


@dataclass(frozen=True)
class Idle:
    """Keys that have no effect here. They are accepted, and named in a warning."""

    keys: str
    why: str


@dataclass(frozen=True)
class Refused:
    """Keys that are refused, unless the value is null or one of `but`, which describe what happens here anyway."""

    keys: str
    advice: str
    but: tuple[object, ...] = ()


Row = Moved | Derived | Idle | Refused

TABLE: tuple[Row, ...] = (
    Moved("MODEL.{path,trust_remote_code,enable_gradient_checkpointing,enable_activation_offload}"),
    Moved("MODEL.{lora_rank,lora_alpha,target_modules}"),
    Moved("ACTOR.{ppo_mini_batch_size,ppo_max_token_len_per_gpu,use_torch_compile}"),
    Moved("ACTOR.{loss_agg_mode,policy_loss.loss_mode,clip_ratio_c,entropy_coeff,grad_clip}"),
    Moved("ACTOR.{optim.{lr,betas,weight_decay},fsdp_config.{offload_policy,fsdp_size}}"),
    Moved("ROLLOUT.{n,temperature,top_p,top_k,val_kwargs.{n,temperature,top_p,top_k}}"),
    Moved("ROLLOUT.{tensor_model_parallel_size,gpu_memory_utilization,max_num_seqs,enable_rollout_routing_replay}"),
    Moved("ROLLOUT.quantization"),
    Moved("ACTOR.kl_loss_type", values={"k1": "kl", "k2": "mse", "k3": "low_var_kl"}),
    Moved("ACTOR.optim.clip_grad", "actor.grad_clip"),
    Moved("ACTOR.optim.override_optimizer_config.eps", "actor.optim.eps"),
    Moved("{ACTOR,ACTOR.fsdp_config,actor}.ulysses_sequence_parallel_size", "actor.context_parallel_size"),
    Moved("ROLLOUT.prompt_length", "data.max_prompt_length"),
    Moved("ROLLOUT.response_length", "data.max_response_length"),
    Moved("ROLLOUT.engine_kwargs.vllm.*", "rollout.engine_kwargs.*"),
    Moved("TURNS.max_tool_response_length", "agent.max_observation_chars"),
    Moved("TURNS.max_parallel_calls", "agent.max_turn_calls"),
    Moved("{custom_reward_function,reward.custom_reward_function}.reward_kwargs.*", "reward.kwargs.*"),
    Moved("reward_model.num_workers", "reward.num_workers"),
    Moved("critic.optim.clip_grad", "critic.grad_clip"),
    Moved("data.seed", "trainer.seed"),
    Moved("data.trust_remote_code", "model.trust_remote_code"),
    Moved("trainer.default_local_dir", "trainer.run_dir"),
    Derived(
        "ROLLOUT.name", "`rollout.name`: `vllm` is `auto` and `hf` is `torch`. SGLang and TensorRT-LLM are refused"
    ),
    Derived("{custom_reward_function,reward.custom_reward_function}.{path,name}", "`reward.fn=PATH:NAME`"),
    Derived("ACTOR.{use_kl_loss,kl_loss_coef}", "`actor.kl_loss_coef` (0.001) if the first is true, and else 0"),
    Derived(
        "ACTOR.{clip_ratio,clip_ratio_low,clip_ratio_high}",
        "`actor.clip_ratio_low` and `_high`. As in verl, `clip_ratio` counts only for one that is set to null",
    ),
    Derived(
        "ACTOR.optim.lr_warmup_steps ROLES.optim.lr_warmup_steps_ratio",
        "`optim.lr_warmup_steps`. A ratio needs `trainer.total_training_steps`",
    ),
    Derived("ROLLOUT.val_kwargs.do_sample", "False makes validation greedy. Otherwise its temperature decides"),
    Derived("ROLLOUT.max_model_len", "Refused if it is below the longest prompt and response together"),
    Derived("TURNS.{enable,tool_config_path}", "`agent.tools=verl:PATH`, unless `enable` is false"),
    Derived("TURNS.{max_assistant_turns,max_turns,max_user_turns}", "`agent.max_turns`"),
    Derived("ROLLOUT.agent.default_agent_loop", "`tool_agent` turns the tools on. A loop of your own is refused"),
    Derived(
        "critic.{ppo_mini_batch_size,loss_agg_mode,optim.{weight_decay,betas}} "
        "critic.model.{lora_rank,lora_alpha,target_modules}",
        "The critic has the actor's, and another value is refused",
    ),
    Derived("critic.enable", "`algorithm.adv_estimator=gae` decides, and false beside it is refused"),
    Derived(
        "data.{filter_overlong_prompts,truncation}",
        "Longer prompts are always left out and counted. Cutting them is refused",
    ),
    Derived("MODELS.tokenizer_path REF.model.path", "Refused unless it is the model's own path"),
    Derived("trainer.resume_mode", "`disable` is refused if the run folder has a checkpoint, and `resume_path` always"),
    Refused(
        "{ACTOR,REF,critic,FSDP}.strategy",
        "Megatron and other backends are not built",
        ("fsdp", "fsdp2"),
    ),
    Refused("model_engine", "Megatron and other backends are not built", ("dp",)),
    Refused(
        "{ACTOR,REF,critic,reward_model}.{megatron,veomni,torchtitan}.*",
        "Megatron and other backends are not built: start from the FSDP form of the script",
    ),
    Refused("MODELS.lora.*", "These are Megatron's adapters: use actor_rollout_ref.model.lora_rank", (0, False)),
    Refused("ROLLOUT.engine_kwargs.{sglang,trtllm}.*", "SGLang and TensorRT-LLM are not built: use vLLM"),
    Refused(
        "ROLLOUT.{data_parallel_size,expert_parallel_size,pipeline_model_parallel_size}",
        "A replica is only tensor-parallel, and there are as many as fit",
        (1,),
    ),
    Refused("actor_rollout_ref.hybrid_engine", "Use trainer.placement=split", (True,)),
    Refused("ROLLOUT.{nnodes,disaggregation.enabled}", "Use trainer.placement=split", (0, False)),
    Refused("trainer.v1.trainer_mode", "Use rollout.max_staleness and trainer.placement", ("sync",)),
    Refused("trainer.device", "Only NVIDIA GPUs and CPUs are supported", ("cuda", "cpu")),
    Refused(
        "algorithm.use_kl_in_reward",
        "The KL is a term of the loss here: use actor_rollout_ref.actor.use_kl_loss=True",
        (False,),
    ),
    Refused("ROLES.ppo_epochs", "Each batch is trained on once", (1,)),
    Refused("ROLES.shuffle", "Mini-batches are whole groups, in the order of the batch", (False,)),
    Refused("ROLES.optim.{lr_scheduler_type,warmup_style}", "The rate is constant after warm-up", ("constant",)),
    Refused(
        "ROLES.optim.{optimizer,optimizer_impl,override_optimizer_config.*}",
        "actor.optim.name chooses the optimizer",
        ("AdamW", "torch.optim"),
    ),
    Refused(
        "algorithm.rollout_correction.{rollout_is,rollout_rs,rollout_token_veto_threshold,bypass_mode} "
        "algorithm.rollout_correction.use_policy_gradient",
        "Every loss is corrected for the sampler already",
        (False,),
    ),
    Refused("ACTOR.tis_imp_ratio_cap", "Every loss is corrected for the sampler already", (-1,)),
    Refused(
        "algorithm.filter_groups.metric",
        "The filter compares rewards",
        ("reward", "score", "seq_reward", "seq_final_reward"),
    ),
    Refused(
        "algorithm.use_pf_ppo {ACTOR,FSDP}.qat.enable MODELS.mtp.enable",
        "It is not built",
        (False,),
    ),
    Refused("ROLLOUT.{ignore_eos,over_sample_rate,skip_rollout}", "It is not built", (False, 0)),
    Refused("skip.{rollout,rollout_tq,async_rollout}.enable", "It is not built", (False,)),
    Refused("ACTOR.freeze_vision_tower", "The vision tower is always frozen", (True,)),
    Refused("MODELS.override_config.{attention_dropout,embd_pdrop,resid_pdrop}", "Dropout is always off", (0,)),
    Refused("ROLLOUT.do_sample", "Training needs sampled episodes", (True,)),
    Refused("{ROLLOUT,FSDP}.dtype", "GPUs compute in bfloat16", ("bfloat16", "bf16")),
    Refused("ROLLOUT.quantization_config_file", "`rollout.quantization=fp8` is the only format"),
    Refused(
        "MODELS.{hf_config_path,custom_chat_template,external_lib,override_config.*} data.tokenizer",
        "Save the model with that change, and give its folder as the path",
    ),
    Refused("MODELS.exclude_modules", "Name those that get adapters in target_modules"),
    Refused("MODELS.lora_adapter_path", "Merge the adapter into the model, or use trainer.init_from"),
    Refused("REWARD_MODEL.enable", "Use reward.fn=model and reward.model.path", (False,)),
    Refused("reward_model.reward_manager reward.reward_manager.name", _MANAGER, ("naive", "prime", "dapo")),
    Refused(
        "reward_model.reward_loop_{source,module_path,class_name} reward.reward_manager.{source,module.path}",
        _MANAGER,
        ("register",),
    ),
    Refused("{reward_model.,reward.,}sandbox_fusion.url", _MANAGER),
    Refused(
        "{reward_model,reward}.reward_kwargs.overlong_buffer_cfg.enable",
        "Use algorithm.length_penalty, or episode.response_length in a reward function",
        (False,),
    ),
    Refused("distillation.*", "Use distill.teacher", (False,)),
    Refused(
        "data.{custom_cls.path,sampler.class_path,datagen.path} trainer.v1.sampler.custom_sampler.path",
        "data.train_files=FILE.py:NAME makes rows, and data.sources mixes them",
    ),
    Refused("data.{train_max_samples,val_max_samples}", "Give a file with fewer rows", (-1,)),
    Refused("data.reward_fn_key", "Name the column data_source", ("data_source",)),
    Refused("data.image_key", "Name the column images", ("images",)),
    Refused("data.mm_processor_kwargs.*", "Set it in the model's preprocessor_config.json"),
    Idle("TURNS.format", "The format of tool calls is found from the chat template"),
    Refused("TURNS.tool_response_truncate_side", "A long result keeps its head and its tail", ("middle",)),
    Refused("TURNS.function_tool_path", "Name each function in agent.tools, as FILE.py:NAME"),
    Refused(
        "TURNS.{interaction_config_path,completion_callback} "
        "ROLLOUT.agent.{agent_loop_config_path,custom_async_server.path}",
        "Use agent.env or agent.command",
    ),
    Refused("trainer.val_only", "Use verl-lite eval", (False,)),
    Refused("trainer.resume_from_path", "Use trainer.init_from, or make verl's merged model the model's path"),
    Refused("trainer.{default_hdfs_dir,checkpoint_callback_class}", "trainer.run_dir may be any fsspec URL"),
    Idle(
        "ROLES.{ppo_micro_batch_size{,_per_gpu},use_dynamic_bsz} trainer.balance_batch",
        "Micro-batches are packed and balanced by tokens, up to `actor.ppo_max_token_len_per_gpu`",
    ),
    Idle(
        "{ROLLOUT,REF}.log_prob_{micro_batch_size{,_per_gpu},use_dynamic_bsz,max_token_len_per_gpu}",
        "The same",
    ),
    Idle("critic.{{ppo,forward}_max_token_len_per_gpu,forward_micro_batch_size{,_per_gpu}}", "The same"),
    Idle(
        "{MODELS,ACTOR}.{use_remove_padding,use_fused_kernels,use_liger,fused_kernel_options.*,tiled_mlp.*}",
        "There is never padding, and logits are computed in chunks. See `model.mlp_tile_tokens`",
    ),
    Idle(
        "{ACTOR,REF,FSDP}.{entropy_{checkpointing,from_logits_{with_chunking,chunk_size}},pad_to_length{,_bucket}}",
        "The same",
    ),
    Idle(
        "FSDP.{{param,grad,optimizer}_offload,offload_policy,fsdp_size,wrap_policy.*,reshard_after_forward} "
        "FSDP.{forward_{prefetch,only},use_{orig_params,torch_compile,no_sync_for_gradient_accumulation}} "
        "FSDP.{model_dtype,ulysses_sequence_parallel_size,seed,full_determinism,turbo_config.*}",
        "FSDP2 with fp32 masters, which leave the GPU if the memory plan says so. All models are sharded alike",
    ),
    Idle(
        "{REF,critic}.{ulysses_sequence_parallel_size,use_torch_compile} "
        "critic.model.{enable_{gradient_checkpointing,activation_offload},trust_remote_code}",
        "The reference and the critic have the actor's",
    ),
    Idle(
        "ROLLOUT.{mode,enforce_eager,free_cache_engine,load_format,layered_summon,multi_stage_wake_up} "
        "ROLLOUT.{enable_{chunked_prefill,prefix_caching},max_num_batched_tokens,cudagraph_capture_sizes} "
        "ROLLOUT.{scheduling_policy,disable_log_stats,skip_tokenizer_init,calculate_log_probs,logprobs_mode} "
        "ROLLOUT.{limit_images,n_gpus_per_node,update_weights_bucket_megabytes,checkpoint_engine.*} "
        "ROLLOUT.{router_config_path,agent.num_workers}",
        "The run sets its engines up. See `rollout.engine_kwargs` and `rollout.sync_bucket_mb`",
    ),
    Idle(
        "MODELS.{override_config.attn_implementation,lora.merge}",
        "The run chooses the attention kernel, and engines always get adapters unmerged",
    ),
    Idle("ROLLOUT.{seed,full_determinism} ROLES.data_loader_seed", "`trainer.seed` seeds everything"),
    Idle(
        "TURNS.{use_inference_chat_template,tokenization_sanity_check_mode,num_repeat_rollouts}",
        "Sampled tokens are never tokenised again",
    ),
    Idle(
        "data.{return_{raw_chat,raw_input_ids,full_prompt,multi_modal_inputs},{val,gen}_batch_size} "
        "data.{validation_shuffle,{dataloader_num,filter_overlong_prompts}_workers,image_patch_size} "
        "data.{video,audio}_key {data,MODELS}.use_shm",
        "They steer verl's loaders",
    ),
    Idle("algorithm.filter_groups.max_{num,inflight}_gen_batches", "See `algorithm.max_rejected_groups`"),
    Idle(
        "ROLES.checkpoint.* trainer.{max_critic_ckpt_to_keep,del_local_ckpt_after_load,esi_redundant_time}",
        "A checkpoint has all that resuming needs, and `verl-lite export` makes a Hugging Face folder of it",
    ),
    Idle(
        "trainer.{log_val_generations,{rollout,validation}_data_dir} ACTOR.calculate_{entropy,sum_pi_squared} "
        "ROLLOUT.{trace.*,prometheus.*,moe_load_balance_metrics_interval}",
        "The run folder has the metrics and the episodes",
    ),
    Idle(
        "global_profiler.* {actor_rollout_ref,ACTOR,REF,ROLLOUT,critic,reward_model}.profiler.* "
        "trainer.{npu_profile.*,{controller,worker}_nsight_options.*}",
        "The only profiler is that of trainer.profile_steps",
    ),
    Idle(
        "ray_kwargs.{ray_init.{num_cpus,num_gpus},timeline_json_file} ray_init.{num_cpus,timeline_json_file} "
        "transfer_queue.* actor_rollout_ref.nccl_timeout ACTOR.use_prefix_grouper "
        "trainer.{ray_wait_register_center_timeout,use_legacy_worker_impl,use_v1}",
        "They steer verl's workers. See `trainer.stall_timeout_s`",
    ),
    Refused("ray_kwargs.ray_init.*", "Export variables in the shell, and give a cluster's address as RAY_ADDRESS"),
    Idle(
        "algorithm.{kl_penalty,kl_ctrl.{type,kl_coef,horizon,target_kl},pf_ppo.*} "
        "algorithm.rollout_correction.{loss_type,rollout_is_{threshold,batch_normalize},rollout_rs_threshold{,_lower}}",
        "They belong to something that is refused above",
    ),
    Idle(
        "ACTOR.{tau_{pos,neg},policy_loss.{clip_cov_{ratio,lb,ub},kl_cov_ratio,ppo_kl_coef,dro_beta}} "
        "ROLES.{loss_scale_factor,optim.{min_lr_ratio,num_cycles,total_training_steps,zero_indexed_step}}",
        "The same",
    ),
    Idle(
        "REWARD_MODEL.{model.*,model_path,rollout.*,strategy,enable_resource_pool,n_gpus_per_node,nnodes} "
        "REWARD_MODEL.{max_length,micro_batch_size{,_per_gpu},use_dynamic_bsz,forward_max_token_len_per_gpu} "
        "REWARD_MODEL.{ulysses_sequence_parallel_size,launch_reward_fn_async,use_reward_loop}",
        "The same",
    ),
    Idle(
        "{reward_model,reward}.reward_kwargs.{max_resp_len,overlong_buffer_cfg.{len,penalty_factor,log}} "
        "{reward_model.,reward.,}sandbox_fusion.{max_concurrent,memory_limit_mb} "
        "data.{custom_cls.name,sampler.class_name,datagen.name} "
        "ROLLOUT.{agent.custom_async_server.name,skip_dump_dir}",
        "The same",
    ),
)


def row_of(key: str) -> Row | None:
    """Return the first row that names the key, or else the row of the nearest section around it."""
    rows = known_keys()
    for pattern in (key, *(f"{section}.*" for section in enclosing_keys(key))):
        if pattern in rows:
            return rows[pattern]
    return None


@functools.cache
def known_keys() -> dict[str, Row]:
    """Return each of verl's keys with the first row that names it."""
    rows: dict[str, Row] = {}
    for row in TABLE:
        for pattern in row.keys.split():
            for key in _expanded(pattern):
                rows.setdefault(key, row)
    return rows


def _expanded(pattern: str) -> list[str]:
    """Return the keys that a pattern with shorthands and braces stands for."""
    for short, full in _SHORTHAND.items():
        pattern = pattern.replace(short, full)
    braces = re.search(r"\{([^{}]*)\}", pattern)
    if not braces:
        return [pattern]
    options = (pattern[: braces.start()] + choice + pattern[braces.end() :] for choice in braces[1].split(","))
    return list(dict.fromkeys(key for option in options for key in _expanded(option)))
