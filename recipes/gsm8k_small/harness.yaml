system_prompt: Solve the problem in a few short steps. End with "#### " followed by the final number.
