"""Top-p over the whole vocabulary, for samplers that apply top-k first."""

from torch import Tensor

from rollout.settings import TOP_P_CAP


def share_within_cap(logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """[rows]: the top-p that gives the true nucleus in those rows whose top-k is only `TOP_P_CAP`.

    If the tokens within the cap hold 0.8 of the probability, a nucleus of 0.6 is 0.75 of theirs, and one of
    0.9 is all of them.
    """
    likeliest = logits.topk(min(TOP_P_CAP, logits.shape[1])).values
    held = (likeliest.logsumexp(-1) - logits.logsumexp(-1)).exp()
    return (top_p / held).clamp(max=1).to(top_p.dtype).where(top_k == TOP_P_CAP, top_p)
