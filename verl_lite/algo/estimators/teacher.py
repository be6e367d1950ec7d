"""On-policy distillation: a token is as good as the teacher finds it more likely than the student does."""

from torch import Tensor


def teacher_advantages(teacher_logprobs: Tensor, old_logprobs: Tensor, clip: float | None = None) -> Tensor:
    """Return A = log teacher − log student, with which the policy gradient lowers KL(student ‖ teacher).

    All tensors have the shape [tokens]. The trainer adds this to whatever advantage the reward gives.
    """
    advantages = teacher_logprobs - old_logprobs
    return advantages.clamp(-clip, clip) if clip else advantages
