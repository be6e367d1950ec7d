"""What the paths share in which a model writes the task. That model, the writer, is the one at reward.judge.

inputs.py reads the user's file, and repairing.py has the writer mend its work until it holds up. For a code task,
view.py chooses what the writer sees of the repository, edits.py checks what it wants to change, and change.py turns
that into patches and runs the tests. statements.py checks the text that it adds for the policy.
"""
