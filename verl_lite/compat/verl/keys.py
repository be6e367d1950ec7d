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
    "MEGATRON": "{ACTOR,REF,critic,reward_model}.megatron",
    "TEACHERS": "distillation.teacher_models",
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
    Moved("MODEL.{lora_rank,lora_alpha,target_modules,exclude_modules,lora_adapter_path}"),
    Moved("ACTOR.{ppo_mini_batch_size,ppo_epochs,ppo_max_token_len_per_gpu,use_torch_compile}"),
    Moved("ACTOR.{loss_agg_mode,policy_loss.loss_mode,clip_ratio_c,entropy_coeff,grad_clip}"),
    Moved("ACTOR.{optim.{lr,betas,weight_decay},fsdp_config.{offload_policy,fsdp_size}}"),
    Moved("ROLLOUT.{n,temperature,top_p,top_k,val_kwargs.{n,temperature,top_p,top_k}}"),
    Moved("ROLLOUT.{tensor_model_parallel_size,gpu_memory_utilization,max_num_seqs,enable_rollout_routing_replay}"),
    Moved("ROLLOUT.quantization"),
    Moved("ACTOR.kl_loss_type", values={"k1": "kl", "k2": "mse", "k3": "low_var_kl"}),
    Moved("ACTOR.optim.{lr_warmup_steps,lr_warmup_steps_ratio,lr_scheduler_type,min_lr_ratio}"),
    Moved("ACTOR.optim.{warmup_style,lr_decay_style}", "actor.optim.lr_scheduler_type"),
    Moved("critic.optim.{warmup_style,lr_decay_style}", "critic.optim.lr_scheduler_type"),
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
    Derived("ROLLOUT.name", "`rollout.name`: `vllm`, `sglang` and `trtllm` are `auto`, and `hf` is `torch`"),
    Derived("{custom_reward_function,reward.custom_reward_function}.{path,name}", "`reward.fn=PATH:NAME`"),
    Derived("ACTOR.{use_kl_loss,kl_loss_coef}", "`actor.kl_loss_coef` (0.001) if the first is true, and else 0"),
    Derived(
        "ACTOR.{clip_ratio,clip_ratio_low,clip_ratio_high}",
        "`actor.clip_ratio_low` and `_high`. As in verl, `clip_ratio` counts only for one that is set to null",
    ),
    Derived(
        "algorithm.{use_kl_in_reward,kl_ctrl.{kl_coef,type}}",
        "`algorithm.kl_reward_coef` (0.001) if the first is true, and else 0. An adaptive coefficient is refused",
    ),
    Derived("ACTOR.{,policy_loss.}tau_{pos,neg}", "`actor.policy_loss.kwargs`, for `sapo`"),
    Derived("ACTOR.loss_scale_factor", "`actor.loss_scale_factor`, for `seq-mean-token-sum-norm`"),
    Derived("algorithm.gdpo_reward_{keys,weights}", "`algorithm.adv_kwargs`, for `gdpo`"),
    Derived(
        "{reward_model,reward}.reward_kwargs.{max_resp_len,overlong_buffer_cfg.{enable,len,penalty_factor}}",
        "`algorithm.overlong_penalty`. As in verl, it needs the reward manager `dapo`",
    ),
    Derived("algorithm.filter_groups.metric", "The filter `varied_metric`, unless the default compares the same"),
    Derived(
        "algorithm.rollout_correction.{rollout_{is{,_threshold,_batch_normalize},rs{,_threshold}},bypass_mode} "
        "algorithm.rollout_correction.loss_type ACTOR.tis_imp_ratio_cap",
        "`algorithm.sampler_correction`. Under `bypass_mode`, `reinforce` is the loss `gpg`",
    ),
    Derived(
        "distillation.{enabled,teacher_key} TEACHERS.* "
        "distillation.distillation_loss.{loss_{mode,max_clamp},use_{policy_gradient,task_rewards}} "
        "distillation.distillation_loss.{distillation_loss_coef,policy_loss_mode,clip_ratio_{low,high}}",
        "`distill` and `algorithm.teacher_clip`, for `k1` as a policy gradient. Other losses are refused",
    ),
    Derived("REWARD_MODEL.{enable,model_path,model.path}", "`reward.fn=model`, unless there is a reward function too"),
    Derived("MODEL.lora.{rank,alpha}", "`model.lora_rank` and `model.lora_alpha`"),
    Derived("ROLES.optim.{min_lr,lr_min}", "`optim.min_lr_ratio`"),
    Derived(
        "ROLES.optim.{num_cycles,total_training_steps,lr_decay_steps}",
        "Refused if the rate would fall otherwise than once, over the whole run",
    ),
    Derived(
        "ray_kwargs.ray_init.runtime_env.env_vars.*",
        "Refused unless the shell has the same, or it steers only verl or its backends",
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
        "Without the filter, `left` is `data.long_prompts=keep_end`, and `right` and `middle` are refused",
    ),
    Derived("MODELS.tokenizer_path REF.model.path", "Refused unless it is the model's own path"),
    Derived(
        "trainer.resume_mode",
        "Only `resume_path` reads `trainer.resume_from_path`. `disable` is refused if the run folder has a checkpoint",
    ),
    Refused(
        "MEGATRON.override_transformer_config.moe_{aux_loss_coeff,z_loss_coeff,router_bias_update_rate}",
        "No loss or bias balances the experts. See actor.freeze_router",
        (0,),
    ),
    Refused("MEGATRON.override_transformer_config.moe_router_load_balancing_type", "The same", ("none",)),
    Refused(
        "{MEGATRON,ACTOR,ACTOR.veomni}.router_replay.mode",
        "Only the engine's routes are replayed, with rollout.enable_rollout_routing_replay",
        ("disabled", "R3"),
    ),
    Refused(
        "MEGATRON.use_dist_checkpointing",
        "The weights come from the model's path. Leave this out if that checkpoint is only a conversion of them",
        (False,),
    ),
    Idle(
        "MEGATRON.override_transformer_config.{recompute_{granularity,method,num_layers,modules},attention_backend} "
        "MEGATRON.override_transformer_config.{{apply_rope,bias_{activation,dropout},masked_softmax}_fusion} "
        "MEGATRON.override_transformer_config.{{gradient_accumulation,moe_permute}_fusion,persist_layer_norm} "
        "MEGATRON.override_transformer_config.{account_for_{embedding,loss}_in_pipeline_split,sequence_parallel} "
        "MEGATRON.override_transformer_config.{num_layers_in_{first,last}_pipeline_stage,deallocate_pipeline_outputs} "
        "MEGATRON.override_transformer_config.{context_parallel_{size,algo},use_{flash_attn,distributed_optimizer}} "
        "MEGATRON.override_transformer_config.{use_fused_{rmsnorm,swiglu},moe_{grouped_gemm,enable_deepep}} "
        "MEGATRON.override_transformer_config.moe_{router_dtype,shared_expert_overlap,token_dispatcher_type}",
        "They choose Megatron's kernels and layout",
    ),
    Refused(
        "MEGATRON.override_transformer_config.*", "It may change the model, which comes from its config.json alone"
    ),
    Refused("MEGATRON.dtype", "GPUs compute in bfloat16", ("bfloat16", "bf16")),
    Refused(
        "MEGATRON.{qat.*,override_mcore_model_config.*} "
        "{ACTOR,REF,critic}.veomni.{qat_implementation,load_checkpoint_path} "
        "ROLLOUT.engine_kwargs.{sglang,trtllm}.{quantization,kv_cache_dtype,json_model_override_args}",
        "It changes the model or its precision. See rollout.quantization and actor.expert_format",
        (False, "none", "auto"),
    ),
    Refused("ACTOR.policy_loss.rollout_correction.*", "Give these under algorithm.rollout_correction"),
    Refused(
        "model_engine ACTOR.model_engine {ACTOR,REF,critic,FSDP}.strategy",
        "FSDP2 trains in the place of verl's own backends",
        ("dp", "fsdp", "fsdp2", "fsdp_turbo", "megatron", "veomni", "torchtitan"),
    ),
    Refused("trainer.device", "NVIDIA GPUs train, or else the CPU", ("cuda", "cpu", "npu")),
    Idle(
        "MEGATRON.* {ACTOR,REF,critic,reward_model}.{veomni,torchtitan}.* "
        "ROLES.optim.override_optimizer_config.{optimizer_{cpu_offload,offload_fraction}} "
        "ROLES.optim.override_optimizer_config.{overlap_cpu_optimizer_d2h_h2d,use_precision_aware_optimizer}",
        "FSDP2 trains, and the memory plan splits the model",
    ),
    Idle(
        "ROLLOUT.{engine_kwargs.{sglang,trtllm}.*,{data,expert,pipeline_model,moe_tensor}_parallel_size}",
        "vLLM samples. A replica is only tensor-parallel, and there are as many as fit",
    ),
    Idle("MODEL.lora.lora_A_init_method", "Adapters start as in peft"),
    Refused("MODELS.lora.*", "Of Megatron's adapters only the rank and the alpha are read", (0, False, "lora")),
    Refused("actor_rollout_ref.hybrid_engine", "Use trainer.placement=split", (True,)),
    Refused("ROLLOUT.{nnodes,disaggregation.enabled}", "Use trainer.placement=split", (0, False)),
    Refused("trainer.v1.trainer_mode", "Use rollout.max_staleness and trainer.placement", ("sync",)),
    Refused("ROLES.shuffle", "Mini-batches are whole groups, in the order of the batch", (False,)),
    Refused(
        "ROLES.optim.{optimizer,optimizer_impl,override_optimizer_config.*}",
        "actor.optim.name chooses the optimizer",
        ("AdamW", "adamw", "adam", "torch.optim"),
    ),
    Refused(
        "algorithm.rollout_correction.{rollout_{token_veto_threshold,rs_threshold_lower},use_policy_gradient}",
        "verl 0.9 has rollout_rs, rollout_rs_threshold and loss_type in its place",
        (False,),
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
    Refused("{ROLLOUT,FSDP}.dtype FSDP.mixed_precision.param_dtype", "GPUs compute in bfloat16", ("bfloat16", "bf16")),
    Idle("FSDP.mixed_precision.{reduce,buffer}_dtype", "Gradients are reduced in fp32, and buffers keep their type"),
    Refused("ROLLOUT.quantization_config_file", "`rollout.quantization=fp8` is the only format"),
    Refused(
        "MODELS.{hf_config_path,custom_chat_template,external_lib,override_config.*} data.tokenizer",
        "Save the model with that change, and give its folder as the path",
    ),
    Refused("critic.model.{exclude_modules,lora_adapter_path}", "The critic has new adapters on the actor's maps"),
    Refused("reward_model.reward_manager reward.reward_manager.name", _MANAGER, ("naive", "prime", "dapo", "gdpo")),
    Refused(
        "reward_model.reward_loop_{source,module_path,class_name} reward.reward_manager.{source,module.path}",
        _MANAGER,
        ("register",),
    ),
    Refused("{reward_model.,reward.,}sandbox_fusion.url", _MANAGER),
    Idle(
        "distillation.{nnodes,n_gpus_per_node,distillation_loss.{topk,log_prob_min_clamp,clip_ratio}}",
        "A teacher is in the reference pool, and scores only the sampled tokens",
    ),
    Refused(
        "data.{custom_cls.path,sampler.class_path,datagen.path} trainer.v1.sampler.custom_sampler.path",
        "data.train_files=FILE.py:NAME makes rows, and data.sources mixes them",
    ),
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
        "ray_kwargs.{ray_init.{num_cpus,num_gpus,runtime_env.py_executable},timeline_json_file} "
        "ray_init.{num_cpus,timeline_json_file} "
        "transfer_queue.* actor_rollout_ref.nccl_timeout ACTOR.use_prefix_grouper "
        "trainer.{ray_wait_register_center_timeout,use_legacy_worker_impl,use_v1}",
        "They steer verl's workers. See `trainer.stall_timeout_s`",
    ),
    Refused("ray_kwargs.ray_init.*", "Export variables in the shell, and give a cluster's address as RAY_ADDRESS"),
    Idle(
        "algorithm.{kl_ctrl.{horizon,target_kl},pf_ppo.*}",
        "They belong to something that is refused above",
    ),
    Idle(
        "ACTOR.policy_loss.{clip_cov_{ratio,lb,ub},kl_cov_ratio,ppo_kl_coef,dro_beta} "
        "critic.loss_scale_factor ROLES.optim.zero_indexed_step",
        "The same",
    ),
    Idle(
        "REWARD_MODEL.{model.*,rollout.*,strategy,enable_resource_pool,n_gpus_per_node,nnodes} "
        "REWARD_MODEL.{max_length,micro_batch_size{,_per_gpu},use_dynamic_bsz,forward_max_token_len_per_gpu} "
        "REWARD_MODEL.{ulysses_sequence_parallel_size,launch_reward_fn_async,use_reward_loop}",
        "The reward model runs in the scoring processes",
    ),
    Idle(
        "{reward_model,reward}.reward_kwargs.overlong_buffer_cfg.log "
        "{reward_model.,reward.,}sandbox_fusion.{max_concurrent,memory_limit_mb} "
        "data.{custom_cls.name,sampler.class_name,datagen.name} "
        "ROLLOUT.{agent.custom_async_server.name,skip_dump_dir}",
        "They steer verl's logs, or belong to something that is refused above",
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
