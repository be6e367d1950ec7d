"""State machines that decide which tasks are drawn, where they run and when they are trained on.

Nothing here starts a process, waits or reads a clock. The training loop reports what has happened, and asks what to do
next. So all of it can be tested, and simulated at any scale, without a model.

The words:
- A *draw* is one pick of a task. It is played `rollout.n` times, and those episodes are a *group* (a `Sample`).
- A *source* is one dataset of a mix, with a weight. A run without a mix has one source.
- *Version* v is the weights after v updates. A group's *staleness* is the version that trains on it, minus the
  version that sampled its oldest token. `rollout.max_staleness` bounds it, and 0 means synchronous training.

The life of a group, and the file that decides each stage:
1. quotas.py divides each coming batch among the sources, by their weights.
2. buffer.py says whether a source may start another group, which must find a batch before it is too stale.
3. mixer.py says whose turn it is. Slow sources and sources whose groups are often rejected must start more groups.
4. cursor.py picks the source's next task, passing over those that curriculum.py has rested or retired.
5. adaptive.py says how many attempts it gets. dispatch.py picks their replicas, with the estimates of lengths.py.
6. credit.py accepts or rejects the scored group. A rejected one is replaced by a new draw, so that every batch is full
   of groups that teach something. This is *dynamic sampling*. diagnosis.py notices when it goes on for too long.
7. plan.py turns a full batch into advantages, loss weights and the work of each trainer rank.

sampler.py joins stages 1 to 4 and 6, and state.py is what a checkpoint keeps of it. scheduler.py adds stage 5 and the
deadlines, and is what the training loop talks to. layout.py stands apart: it puts the pools' processes on devices.
"""
