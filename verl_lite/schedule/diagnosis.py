"""Why a source's groups keep being rejected."""

from collections import Counter

from verl_lite.trajectory import Sample


def diagnose(rejected: list[Sample]) -> str:
    lines = [f"{len(rejected)} groups in a row were rejected (algorithm.max_rejected_groups)."]
    episodes = [episode for sample in rejected for episode in sample.episodes]
    if errors := [episode.verdict.error for episode in episodes if episode.verdict.score is None]:
        lines.append(f"{len(errors)} of their {len(episodes)} episodes got no score, last with {errors[-1]}.")
    if masked := sum(episode.turns > 0 and not episode.trained_length for episode in episodes):
        lines.append(f"algorithm.penalties masked every turn of {masked} episodes.")
    rewards = [set(sample.rewards) for sample in rejected if len(sample.scored) > 1]
    if equal := Counter(own.pop() for own in rewards if len(own) == 1):
        common = ", ".join(f"{score:g} in {count} groups" for score, count in equal.most_common(3))
        truncated = sum(episode.truncated for episode in episodes) / len(episodes)
        lines.append(
            f"All rewards of a group were equal: {common}. {truncated:.0%} of the episodes reached "
            "data.max_response_length. Check the reward with `verl-lite score`, use easier or harder tasks, "
            "raise rollout.n, or set algorithm.filter_groups.enable=false."
        )
    return " ".join(lines)
