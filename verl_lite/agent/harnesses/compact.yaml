system_prompt: >-
  You carry out long tasks on an offline Linux machine. From time to time you will be asked for notes, which then replace
  this conversation, so keep results in files. End by stating the outcome in a reply that calls no tool.
tools: [bash, read, write, edit]
context:
  policy: compact
max_turns: 200
