# The harness of a run that names none. Every other harness takes from it the keys that it leaves out.
system_prompt: null  # comes before a task's own
tools: []  # as in agent.tools; those and the environment's are added
context:
  policy: cut  # cut: a full context ends the episode; compact: the model summarises, and a new context starts
  max_observation_chars: 8000  # under both policies, a longer tool result is cut to its head and tail
  compact_at: 0.75  # compact: the share of data.max_response_length at which the summary is asked for
  summary_prompt: >-
    Your context is nearly full, and will be replaced by the task and your notes. Call no tool now. Write those notes:
    what you have found, what you have changed, and what is left to do.
  resume_prompt: "You have worked on this task already. Go on from your notes:"
max_turns: 50  # agent.max_turns overrides it
max_turn_tokens: null  # agent.max_turn_tokens overrides it
held_out: false  # true refuses it for training
