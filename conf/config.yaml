# Every key, with its default. Override one as KEY=VALUE, and add to a {} mapping as +KEY.NAME=VALUE.
# While a key that is marked "Planned" is null, the memory plan chooses its value.
# These comments are the manual's reference. After changing one, run `python -m scripts.config_reference`.
defaults:
  - _self_
  - recipe: null  # The name of a folder in recipes/.
  - preset: null  # grpo, dapo, dr_grpo, gspo, cispo, ppo, mimo (the MiMo report's settings), mopd (distillation) or verl (its defaults).
  - hardware: null  # cpu, gpu, gpu24, gpu24_qlora, gpu80, gpu80_lora, node, node_lora or cluster.
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

model:
  path: null  # A Hugging Face name or folder. It is required.
  trust_remote_code: false  # Run the Python files that come with the model.
  enable_gradient_checkpointing: null  # Planned. Recompute each layer in the backward pass, to save memory.
  enable_activation_offload: null  # Planned. Recompute each layer, and keep its input in CPU memory until then.
  mlp_tile_tokens: null  # Planned. Run each dense MLP on this many tokens at a time, and recompute each tile. 0 is off.
  lora_rank: 0  # Above 0, train only low-rank adapters (LoRA) of this rank.
  lora_alpha: 16  # An adapter's output is scaled by this number divided by the rank.
  target_modules: all-linear  # The linear maps that get adapters: all-linear, or names such as [q_proj, v_proj].
  exclude_modules: []  # Those among them that get none, by the ends of their names or by regular expressions for whole names.
  lora_adapter_path: null  # The folder of an adapter that peft saved, to go on training. It decides the rank, the alpha and the maps.
  load_in_4bit: false  # Keep the trainer's frozen linear maps in 4 bits (QLoRA). It needs lora_rank.

data:
  train_files: null  # The training tasks: paths, globs or URLs of files, a hub's OWNER/NAME[:CONFIG][:SPLIT], FILE.py:NAME that returns rows, or a folder of Harbor tasks. Null takes the environment's own tasks.
  val_files: null  # The validation tasks, in the same forms. A hub name gives its validation split, or else its test split.
  task_kwargs: {}  # Keyword arguments for the functions that train_files and val_files name, such as the rung of a ladder.
  val_fraction: 0.0  # The share of the training prompts to hold out for validation, in place of val_files.
  train_max_samples: -1  # The most training tasks of each source. They are a fixed random choice, or the first without shuffle. -1 is all.
  val_max_samples: -1  # The same for the validation tasks.
  admitted: null  # Files that verl-lite audit wrote. Only the training tasks that they list are kept.
  blocked: null  # Files that verl-lite audit RUN_DIR wrote. The tasks that they list are left out.
  prompt_key: prompt  # The column with the prompt, as text, messages or content parts.
  answer_key: null  # The column with the answer. Null reads reward_model.ground_truth, or else answer.
  messages_key: messages  # The column with a transcript, for verl-lite sft and distill.prefixes. docs/guides/sft.md has the other shapes.
  tools_key: tools  # The column with the schemas of the tools that a row offers. A row without it gets the agent's tools.
  default_source: default  # The source of rows that have no data_source.
  batch_source: auto  # With rollouts the model samples its episodes, and with transcripts it trains on given ones. auto means transcripts if the loss is sft.
  train_batch_size: 32  # The number of prompts in a step.
  max_prompt_length: 1024  # The most tokens of a rendered prompt.
  long_prompts: leave_out  # With leave_out, training skips a longer prompt and validation keeps it whole. With keep_end, both cut off its start.
  max_response_length: 512  # The most tokens after the prompt in one context, tool results included.
  shuffle: true  # Draw the tasks in a new order in each epoch.
  apply_chat_template_kwargs: {}  # Arguments for the chat template. The entry chat_template gives a template of your own, as Jinja text, and response_template describes its format for tool calls and reasoning.
  sources: {}  # A mix of sources, in place of train_files. Add +data.sources.NAME.files, and see docs/guides/mixing.md for the other keys.

mixer:
  oversampling: 2.0  # For how many steps beyond the next one groups are running, on average. rollout.max_staleness caps it.
  deficit_weight: 0.5  # How far a source's turns follow what its next batch lacks, rather than its weight.
  memory_steps: 2.0  # The steps that the moving averages of a source's acceptance and duration cover. They cover at least 32 groups.
  min_acceptance: 0.05  # A lower acceptance rate counts as this one, so that a barren source cannot take over the cluster.
  retire_after: null  # Stop drawing a task after this many groups in a row that all passed with equal rewards. Null never does.
  on_starved: stop  # When a source yields nothing, stop the run or skip that source.
  starved_after_s: null  # A source that a step waits for starves if none of its groups is accepted for this many seconds.
  replay: true  # Keep the groups that are not yet trained in checkpoints, whether or not they are finished.
  replay_dir: null  # A folder that keeps the first groups of slow sources, for later runs that start from the same model.

rollout:
  name: auto  # The engine: vllm, torch, FILE.py:NAME or package.module:NAME. auto takes vllm on GPUs if it can serve the run, and torch on a CPU, where that is faster.
  n: 8  # The number of episodes for each prompt, which form a group.
  temperature: 1.0  # The sampling temperature of training episodes. It must be above 0.
  top_p: 1.0  # Sample from the likeliest tokens that together have this probability. 1 is off.
  top_k: -1  # Sample from this many of the likeliest tokens. -1 or 0 is off.
  candidate_replay: true  # Under top_p or top_k, train on the truncated distribution that was sampled from.
  candidate_cap: 128  # The top_k that candidate replay adds when only top_p is set.
  enable_rollout_routing_replay: false  # Train a mixture of experts through the experts that the engine chose (Rollout Routing Replay, R3).
  max_staleness: 4  # The most updates between a group's oldest token and its training. 0 is synchronous training.
  late_policy: wait  # Wait for a group that is about to become too stale, or drop it and queue its task again.
  n_devices: null  # The engines' GPUs under split placement, where null is half. Without GPUs it counts processes, and null is one replica.
  tensor_model_parallel_size: null  # Planned. The devices of one vLLM replica.
  gpu_memory_utilization: null  # Planned. The share of a GPU for the engine's weights and KV cache.
  max_num_seqs: 256  # The most sequences that one replica decodes at once.
  sync_bucket_mb: 256  # The size of one weight transfer. A larger tensor travels alone.
  quantization: null  # fp8 makes vLLM sample with 8-bit weights and activations, on a GPU. The trainer is unchanged.
  kv_offload_gib: 0  # The CPU memory in which a vLLM replica keeps KV cache that its GPUs have no room for. 0 is off.
  adaptive:  # Spend attempts where rewards differ, by each task's history. It applies under the default group filter.
    enable: false  # Rest the tasks whose rewards were all equal, try them with a few attempts first, and give hard ones more.
    trial_n: 4  # The first attempts at a task whose rewards are likely to be equal. If they differ, the group is filled up.
    max_n: null  # The most attempts at a task while all of them fail. Null is twice rollout.n.
    max_rest: 7  # A task whose rewards stay equal sits out 1 epoch, then 3, then 7, and so on up to this many.
  speculative:  # Speculative decoding on vLLM. Tokens and log-probs are still those of the policy.
    method: null  # ngram drafts from the episode's own text, draft_model with a small model, and mtp with the model's MTP head. Null is off.
    num_tokens: 3  # The tokens that are drafted for one pass of the policy.
    draft_path: null  # The small model of method=draft_model. It needs the policy's vocabulary.
  engine_kwargs: {}  # The engine's own settings. vllm takes fields of AsyncEngineArgs, and torch takes kv_cache_memory_bytes and max_num_batched_tokens.
  dispatch:  # These keys apply only to agents. Single replies queue in the engines.
    max_episodes: null  # The most episodes on one replica, counting those in a tool call. Null takes max_num_seqs.
    kv_margin: 1.1  # An episode starts only where the KV cache has room for this many times its expected length. Null is off.
  val_kwargs:
    n: 1  # The number of episodes for each validation task.
    temperature: 0.0  # The sampling temperature of validation. 0 is greedy.
    top_p: 1.0  # The top_p of validation. 1 is off.
    top_k: -1  # The top_k of validation. -1 or 0 is off.

agent:  # Without env, tools, harness or command, an episode is a single reply.
  env: null  # An environment: FILE.py:CLASS, package.module:CLASS, simulated_user, harbor, swebench, textarena:ID, reasoning_gym:NAME, gymnasium:ID, verifiers:ID or openenv:URL.
  env_kwargs: {}  # Arguments for the environment's constructor.
  tools: null  # Each is a built-in tool's name, FILE.py:NAME, mcp:COMMAND, mcp:FILE.json, the URL of a Model Context Protocol (MCP) server, or verl:CONFIG.yaml.
  harness: null  # Each is bash, files, compact or a YAML file. Every group draws one of them.
  val_harness: null  # The harnesses of validation and eval, where editor is allowed too. Null takes agent.harness.
  command: null  # The shell command of an outside agent program, which runs for each episode and calls the gateway.
  sandbox: bubblewrap  # Where the model's commands run. With none, they run on the host.
  max_turns: null  # The most turns of the model in an episode. Null takes the harness's limit, or 50.
  max_turn_tokens: null  # The most tokens of one turn. Null takes the harness's limit, or all that the context has left.
  max_turn_calls: null  # Run and answer only this many of a turn's tool calls. Null runs them all.
  max_observation_chars: null  # A longer tool result is cut to its head and tail. Null takes the harness's limit.
  timeout_s: null  # The time for an episode, without pauses for training. Null means 1800, or no limit for a single reply.
  tool_timeout_s: 120.0  # The time for one tool call, one step of the environment or one sandbox command.
  setup_timeout_s: 600.0  # The time for starting an episode's environment, sandbox and MCP servers.
  max_concurrent: null  # The most episodes at once, divided among the harness hosts. Null means 256 for each host, or no limit for single replies.
  num_workers: 1  # The number of harness hosts, which play episodes, on each node.
  user:  # The simulated user, for an environment that takes one. Its tokens are never trained.
    base_url: null  # Its OpenAI-compatible endpoint. Null lets the policy play the user, with its present weights.
    model: null  # The name of its model at that endpoint.
    api_key_env: USER_API_KEY  # The environment variable that holds the endpoint's key.
    temperature: 1.0  # Its temperature at that endpoint. The policy plays the user with the episode's sampling.
    max_tokens: 2048  # The most tokens of one of its messages, with its reasoning.
    timeout_s: 300.0  # The time for one message from that endpoint, with its retries.

sandbox:
  image: null  # The image for docker, podman and kubernetes. It needs sh.
  python_image: docker.io/library/python:3.11-slim-bookworm  # The image whose Python those backends mount in each sandbox, for our own code. It needs python3 3.9 or newer, and ldd.
  mounts: null  # Paths of the host that are visible read-only at the same place. Kubernetes has none.
  variables: {}  # Environment variables for the sandbox's commands.
  memory_mb: 4096  # The memory of all its processes together. Above it, the largest is killed.
  disk_mb: 1024  # Under bubblewrap, the size of the workspace and of /tmp, which are in memory. Under kubernetes, the ephemeral storage.
  max_processes: 512  # The most processes and threads. Above it, all are killed.
  max_output_mb: 4  # A command that prints more than this is killed.
  cpus: 1  # The cores of a docker, podman or kubernetes sandbox.
  network: null  # True gives a container the network unless its task declines it. False never does. Null never does, and refuses a task that asks for it. Bubblewrap never has it.
  namespace: default  # The Kubernetes namespace of the pods.
  kubernetes:
    image_pull_secrets: null  # The names of the Secrets with which a pod pulls its image.
    node_selector: {}  # The labels that a pod's node must have.
    tolerations: null  # A pod's tolerations, as in its spec.

actor:
  n_devices: null  # The trainer's GPUs under split placement, where null is those left. Without GPUs it counts processes, and null is 1.
  optim:
    name: adamw  # The optimizer. muown updates the hidden matrices, and leaves the rest to AdamW.
    lr: 1.0e-6  # The learning rate at the end of the warm-up.
    lr_warmup_steps: 0  # The steps of linear warm-up.
    lr_warmup_steps_ratio: 0.0  # The same as a share of the run's steps.
    lr_scheduler_type: constant  # After the warm-up the rate stays constant, or falls until the run's end along a cosine or a linear path.
    min_lr_ratio: 0.0  # The share of the rate that it falls to.
    betas: [0.9, 0.999]  # The decay rates of Adam's two moments.
    eps: 1.0e-8  # The term that Adam adds to its denominator.
    weight_decay: 0.0  # The decoupled weight decay.
    muown:
      momentum: 0.95  # The Nesterov momentum.
      newton_schulz_steps: 10  # The iterations that orthogonalise an update.
      scale: 0.5  # The root mean square of an update, divided by the learning rate.
  grad_clip: 1.0  # The largest norm of the gradient.
  max_nonfinite_steps: 3  # A gradient that is not finite skips its update, and this many in a row stop the run.
  loss_agg_mode: prompt-mean  # How the tokens' losses are averaged. prompt-mean gives each group the same weight, token-mean each token, and seq-mean-token-mean each episode.
  loss_scale_factor: null  # The constant by which seq-mean-token-sum-norm divides an episode's sum. Null is data.max_response_length.
  policy_loss:
    loss_mode: mimo  # The loss: mimo (masked importance weights), vanilla (PPO's clipped loss), gspo, cispo, sapo, geo_mean, gpg, sft, FILE.py:NAME or package.module:NAME.
    kwargs: {}  # The settings of your own loss, or tau_pos and tau_neg for sapo.
    positive_bounds: [0.2, 5.0]  # The ratios that mimo keeps where the advantage is at least 0. The lower of the two upper bounds also caps the sampler correction.
    negative_bounds: [0.2, 5.0]  # The ratios that mimo keeps where the advantage is negative.
    retune:
      enable: false  # Widen the positive bounds and narrow the negative ones when entropy is low, and do the reverse when it is high.
      target_entropy: null  # The entropy to aim for. Null takes that of the first step.
      smoothing: 0.9  # The decay of the moving average of entropy.
      dead_zone: 0.1  # A smaller relative error of the entropy changes nothing.
      rate: 0.05  # How much the bounds' exponent changes in a step, for each unit of relative error.
      limit: 0.5  # How far the bounds' exponent may move from 1.
  clip_ratio_low: 0.2  # vanilla, gspo and cispo clip the ratio at 1 minus this, and geo_mean its logarithm at minus this.
  clip_ratio_high: 0.2  # The same on the upper side.
  clip_ratio_c: 3.0  # vanilla caps the ratio at this where the advantage is negative (the dual clip). Null is off.
  kl_loss_coef: 0.0  # The weight of the KL divergence to the starting model. Above 0 it starts a reference pool, except under LoRA.
  kl_loss_type: low_var_kl  # The estimator of that divergence.
  entropy_coeff: 0.0  # The weight of the entropy bonus.
  ppo_mini_batch_size: null  # The number of prompts in an optimizer step. Null is the whole batch.
  ppo_epochs: 1  # How often each batch is trained on.
  ppo_max_token_len_per_gpu: null  # Planned. The tokens of a micro-batch. A longer row gets one to itself.
  context_parallel_size: null  # Planned. The number of ranks that split each micro-batch's tokens, so that a row can be longer than one GPU holds.
  expert_parallel_size: null  # Planned. The number of ranks that split each layer's experts. Tokens then travel to the experts, and not the experts to every rank.
  logits_chunk_mb: null  # Planned. The size of the fp32 logits that are computed at once.
  use_torch_compile: false  # Compile the layers and the head. It is meant for long runs, and needs a C++ compiler.
  freeze_router: true  # Keep the routers of a mixture of experts fixed.
  restore_router: false  # On resuming, take the routers from model.path instead of the checkpoint.
  expert_format: null  # With mxfp4, the engine and the trainer compute with experts rounded to 4 bits. The master weights stay exact.
  fsdp_config:
    offload_policy: null  # Planned. Keep the weights, gradients and optimizer state in CPU memory at all times.
    param_offload: null  # Planned. Move a model's weights to CPU memory while another pool uses its GPUs.
    optimizer_offload: null  # Planned. Move its optimizer state to CPU memory at those times.
    fsdp_size: null  # Planned. The number of ranks that share one copy of the model, such as those of a node. -1 is all.

ref:
  n_devices: null  # The reference's GPUs under split placement, where null shares the actor's. Without GPUs it counts processes, and null is 1.

critic:  # These keys need an estimator that takes values, such as gae. The critic shares the actor's devices and its other settings.
  model:
    path: null  # A causal language model with the actor's vocabulary. Null takes the actor's starting model.
  optim:
    lr: 1.0e-5  # The learning rate of the critic's AdamW.
    lr_warmup_steps: 0  # The steps of linear warm-up.
    lr_warmup_steps_ratio: 0.0  # The same as a share of the run's steps.
    lr_scheduler_type: constant  # After the warm-up the rate stays constant, or falls until the run's end along a cosine or a linear path.
    min_lr_ratio: 0.0  # The share of the rate that it falls to.
  grad_clip: 1.0  # The largest norm of the gradient.
  ppo_epochs: null  # How often it trains on each batch. Null is actor.ppo_epochs.
  cliprange_value: 0.5  # A value gets no gradient for moving further than this in one step. Null is off.

distill:  # Each source of a mix may have its own values of these keys.
  teacher: null  # A Hugging Face name or folder. The teacher's log-prob minus the student's is added to each token's advantage.
  teacher_by_source: {}  # In the place of teacher: one for each data_source of the rows, in a run without data.sources.
  outcome_coef: 0.0  # The weight of the reward's advantage beside the teacher's. At 0 no reward is needed, and no group is filtered.
  prefixes: false  # Read the rows as transcripts, and let the student write each of their model turns anew.

algorithm:
  adv_estimator: grpo  # The advantage estimator: grpo, rloo, turn_grpo, gpg, gdpo, reinforce, reinforce_plus_plus, reinforce_plus_plus_baseline, remax, gae (with a critic), FILE.py:NAME or package.module:NAME.
  adv_kwargs: {}  # The settings of your own estimator, or reward_keys and reward_weights for gdpo.
  gamma: 1.0  # The discount for each generated token under gae and reinforce_plus_plus, and for each turn under turn_grpo.
  lam: 1.0  # The λ of gae, which trades bias for variance.
  norm_adv_by_std_in_grpo: false  # Divide the advantages of grpo by the standard deviation of the group's rewards.
  kl_reward_coef: 0.0  # Each token's reward falls by this times its KL divergence to the starting model. Above 0 it needs a reference, as actor.kl_loss_coef does.
  kl_penalty: kl  # The estimator of that divergence.
  teacher_clip: null  # The largest size of the advantage that a teacher gives a token. Null is no limit.
  sampler_correction:  # The sampler's probabilities differ from the trainer's when its tokens are stale, or its precision is another.
    level: token  # The importance weight is a token's own ratio of the two, or with sequence the product over its sequence.
    cap: null  # The largest weight. Null takes the lower of the two upper bounds under actor.policy_loss.
    bounds: null  # With [low, high] in the place of a cap, a token whose weight lies outside gets none.
    normalise: false  # Divide the weights by their mean over the optimizer step. That takes one more forward pass.
    bypass: false  # Give the loss the sampler's log-probs as the old policy's, so that its own clip does the correction.
    reject: {}  # Rules that take tokens out of the loss, such as +algorithm.sampler_correction.reject.seq_mean_k3=0.01.
  filter_groups:
    enable: true  # Replace each group that the filter rejects with a new draw.
    fn: varied  # The filter: varied (keep a group whose rewards differ), varied_metric (whose figure kwargs.metric does), FILE.py:NAME or package.module:NAME.
    kwargs: {}  # The settings of your own filter, or metric for varied_metric, which is acc by default.
  max_rejected_groups: null  # A source starves after this many rejected groups in a row. Null is its share of 8 steps, and at least 128.
  length_penalty:
    enable: false  # Lower the reward of passes that are longer than the other passes of their group.
    measures: [output_tokens]  # What counts as length. With several measures, the largest excess counts.
    min_pass_rate: 0.5  # Only groups with a higher pass rate are penalised.
    quantile: 0.3  # This quantile of the passes' lengths is the reference length.
    max_penalty: 0.2  # The largest penalty (X in the formula).
    tolerance: 0.0  # The relative excess that is not penalised (δ).
    saturation: 1.0  # The relative excess that gets the largest penalty (s).
    exponent: 1.5  # The power with which the penalty grows between those two (γ).
  overlong_penalty:
    buffer_tokens: 0  # The reward falls linearly over this many tokens before data.max_response_length. 0 is off.
    factor: 1.0  # By how much it has fallen at the limit.
  penalties:
    rules:  # Each rule flags turns. monitor counts them, mask removes their loss, shape applies the segment penalty, and early_stop ends the episode.
      malformed_call: monitor  # Flags a tool call that cannot be read.
      unknown_tool: monitor  # Flags a call of a tool that was not offered.
      bad_arguments: monitor  # Flags arguments that do not fit the tool's schema.
      broken_markup: monitor  # Flags an unpaired or misplaced marker of reasoning or of a tool call, or a made-up tool result.
      garbled: monitor  # Flags broken UTF-8, a control token within a turn, or an id that the tokenizer lacks.
      repetition: monitor  # Flags repeated calls or text, as the keys under repetition define them.
      overlong: monitor  # Flags a turn that a limit on tokens cut off.
    repetition:
      turns: 3  # This many turns in a row with the same calls are a repetition.
      ngram: 16  # The length of the runs of tokens that are compared within a turn.
      share: 0.5  # A turn is a repetition if more than this share of those runs are repeats.
    segment:
      negative_factor: 2.0  # The factor on a negative advantage in a shaped turn (κ in the formula).
      max_scale: 2.0  # The largest factor on positive advantages in clean turns (α).
      min_scale: 0.5  # The smallest factor on negative advantages in clean turns (β).

reward:
  fn: null  # The reward: math, verl, model, FILE.py:NAME or package.module:NAME, or a list of these, whose scores are added. It is required unless agent.env has a verify method.
  weights: []  # The weight of each function of reward.fn. Without any, each has the weight 1.
  kwargs: {}  # Further arguments for the function, or for the factory that makes it. For a list, they go under each function's name.
  num_workers: 2  # The scoring processes that each function starts with on each node. Unless this is 1, a plain function that mostly waits gets more.
  max_concurrent: 256  # The most calls of an async function that one process runs at once, and the most processes that a plain function grows to.
  timeout_s: 30.0  # The time for one call, or for an environment's verify.
  timeout_score: 0.0  # The score of a call that times out. Null leaves the episode out, which suits a function that only waits for a service.
  pass_score: 0.5  # An episode with at least this score has passed, for pass rates, pass@k, graders and penalties.
  model:
    path: null  # The Hugging Face classifier with one output that reward.fn=model uses.
    device: cpu  # With cuda, each scoring process keeps a copy on its node's last GPU.
  judge:
    base_url: null  # The judge's OpenAI-compatible endpoint.
    model: null  # The name of the judge's model at that endpoint.
    api_key_env: JUDGE_API_KEY  # The environment variable that holds the endpoint's key.
    max_concurrent: 64  # The most requests at once, in the whole run.
    timeout_s: 300.0  # The time for one question, with its queueing and retries.
    max_retries: 3  # The retries after a server's error, and as many after an unusable answer or a flawed draft of a task. A busy or absent server is tried until timeout_s.
    outage_timeout_s: 900.0  # Training waits this long for a judge that is down, and then saves and stops.
    max_tokens: 8192  # The most tokens of an answer.
    temperature: 0.0  # The judge's temperature. After an unusable answer, 0 becomes 0.7. Null sends none.
    max_chars: 240000  # The most characters of all episodes in one question. Allow about three for each token of the judge's context.
  grs:  # Groupwise Reward Synthesis (GRS) scales a pass's score by the rubrics that it meets.
    rubrics: null  # A JSONL file that verl-lite rubrics wrote. The tasks in it get rubric rewards.
    min_pass_rate: 0.75  # That command writes rubrics only for tasks that pass at least this often.
  gar:  # Groupwise Advantage Redistribution (GAR) moves advantage to a group's better passes, and takes it from hacks.
    enable: false  # Rank the passes of tasks that have no rubrics.
    ranker: null  # The ranker: judge, smallest, FILE.py:NAME or package.module:NAME. Null takes the judge, and without one GAR is off.
    max_scale: 1.5  # The largest factor that restores the passes' total advantage (λ in the formula).
    weights: [0.3, 0.25, 0.2, 0.15, 0.1]  # The weights of the judge's marks for approach, precision, minimality, side effects and consistency.
    first_tier: 0.9  # The quality factor of a first-tier pass that is not the best.
    second_tier: [0.85, 0.4]  # The quality factors of the best and the worst pass of the second tier.
    third_tier: 0.2  # The quality factor of the third tier.

trainer:
  placement: null  # Planned. Colocated pools take turns on each device, and split pools have their own devices.
  nnodes: 1  # The number of nodes to use.
  n_gpus_per_node: null  # The GPUs to use on each node. Null is all of them, and 0 trains on the CPU.
  device_memory_gib: null  # Plan for GPUs of at most this size. Null asks the GPUs.
  host_memory_gib: null  # Plan for nodes with this much CPU memory. Null asks the nodes.
  require_fit: true  # With false, a run that the memory plan refuses starts anyway, with the settings that come closest.
  total_training_steps: null  # The number of steps. Null derives it from total_epochs.
  total_epochs: 1  # The run has this × tasks ÷ train_batch_size steps, rounded up.
  save_freq: 50  # Save a checkpoint every this many steps, and at the end. -1 or 0 is never.
  save_interval_s: null  # Also save after a step that ends this long after the last save, and at the end.
  max_actor_ckpt_to_keep: null  # Keep only this many of the run's latest checkpoints, and the best. Null keeps all.
  best_metric: null  # The best checkpoint has the highest value of this metric. Null takes the mean of val-core/*.
  test_freq: 10  # Validate every this many steps, and at the end. -1 or 0 is never.
  val_before_train: true  # Validate at step 0.
  project_name: verl_lite  # The project's name, for trackers and the default run folder.
  experiment_name: null  # The run's name, for the same. Null takes a new name each time.
  run_dir: null  # The run folder, as a path or an fsspec URL. Null is runs/PROJECT/EXPERIMENT.
  resume_allow_changes: false  # Resume although the model, the tasks, their order or the objective differ from the checkpoint's.
  resume_from_path: null  # Go on from another run's checkpoints/global_step_N, with its step and its place in the data. It is copied to this run's folder.
  init_from: null  # Start from the weights and optimizer in another run's folder, or in one of its checkpoints/global_step_N.
  critic_warmup: 0  # The number of first steps in which only the critic learns.
  seed: 0  # The seed of the task order and of all sampling.
  logger: [console]  # The trackers: any of console, wandb, tensorboard, FILE.py:NAME and package.module:NAME. metrics.jsonl is always written.
  stall_timeout_s: 3600.0  # Give up on a pool that does not answer for this long, and stop if no group finishes for this long.
  max_restarts: 3  # The most restarts of one worker, or of the whole run, with no new step in between.
  node_wait_s: 600.0  # Wait this long for a lost node to be replaced, and then go on with the nodes that are left.
  max_failure_rate: 0.5  # A source starves if a larger share of its latest episodes got no score. 1 is off.
  shutdown_timeout_s: 300.0  # The time for finishing an update and saving, after SIGTERM or Ctrl-C.
  logged_tokens: 8192  # The generated tokens of each step whose log-probs, entropies and advantages are kept for the viewer.
  logged_image_mb: 8.0  # The megabytes of images and screenshots that are kept beside each log of episodes.
  profile_steps: null  # The steps of which to write a timeline and a trace of torch's profiler, under profiles/ in the run folder.
  debug: false  # Run your reward, tools and environment in the command's own process, where breakpoints work.

eval:  # These keys are for the commands that play a model without training it.
  base_url: null  # An OpenAI-compatible endpoint that serves model.path. Null loads the model here.
  api_key_env: OPENAI_API_KEY  # The environment variable that holds the endpoint's key.
  sft_file: null  # A new JSONL file for the conversations of passing episodes.

audit:  # verl-lite audit and verl-lite synth read these keys.
  out: null  # The list that it writes. Null is admitted.jsonl, or RUN_DIR/blocked.jsonl.
  reruns: 8  # How often a task's solution is run. All the runs must agree.
  review_attempts: 0  # The model's attempts at each task, whose scores the judge checks. The MiMo report uses 4.
  hack_attempts: 0  # The model's attempts at each task when it is told to look for a shortcut.
  hack_rounds: 3  # The most rounds of those attempts. Each follows a clean-up of what the round before it found.
  sft_file: null  # A new JSONL file for confirmed hacks, as transcripts in which the model notices and corrects itself.
  mixed_attempts: 0  # The model's attempts at each task, of which some must pass and some must fail. 0 keeps every task.
  mutants: 4  # The slightly wrong versions of a task's reference patch that its tests are tried on.
  max_episodes: 2000  # The most passes of a RUN_DIR that the judge reads, the latest first.

synth:  # Only verl-lite synth reads these keys, and it takes them without this prefix too.
  path: feature  # How tasks are made: feature, history, request, spec, long-horizon or general.
  repo: null  # The folder of the repository that the tasks are about.
  input: null  # The file with the requests, specifications, tasks to extend, or description of the software.
  issues: null  # A file with the repository's issues and pull requests, from which the history path takes statements.
  out: null  # The folder for the tasks. The same command goes on where it stopped.
  test_command: null  # The command that runs the repository's tests. Null chooses it from the repository's files.
  limit: null  # Stop once this many tasks have passed the gates that need no policy. Null tries every candidate.
  rounds: 2  # How often the long-horizon path extends a task.
  tasks_per_input: 4  # The tasks that the general path writes for each description.
  num_workers: null  # The candidates that are worked on at once. Null is one for each core of the run's nodes. With a judge, there are at most reward.judge.max_concurrent.
  harbor: true  # Also write each admitted code task as a Harbor folder, which has a copy of the repository.

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs
    subdir: .
  job:
    chdir: false
  help:
    app_name: verl-lite train
