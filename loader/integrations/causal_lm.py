"""What a causal language model of transformers wants of a batch, and a check that it does with it what we mean."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import cross_entropy, pad

from corpus_cli.core.errors import UsageError
from loader.batches import IGNORE, MicroBatch

PROBE_LENGTH = 8
# As a share of what no border at all would do. In a new hybrid model, the convolutions alone leak about 0.002.
MAX_LEAK = 1e-4


def model_inputs(batch: MicroBatch) -> dict[str, Any]:
    """The arguments of a transformers model, from a batch whose labels are the next tokens.

    The model's loss takes `shift_labels` as they are. Shifting `labels` itself, it would lose the last of each row.
    """
    inputs = {
        "input_ids": batch["input_ids"],
        "labels": pad(batch["labels"][:, :-1], (1, 0), value=IGNORE),
        "shift_labels": batch["labels"].contiguous(),
        "use_cache": False,  # With a cache, sdpa and eager attention ignore the borders in `position_ids`.
    }
    if "position_ids" in batch:
        inputs["position_ids"] = batch["position_ids"]
    if "cu_seqlens" in batch:  # Flash attention finds borders in `position_ids` only if the batch is one row.
        inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = batch["cu_seqlens"]
        inputs["max_length_q"] = inputs["max_length_k"] = batch["max_seqlen"]
    return inputs


def with_spare_position(loss: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A user's loss shifts labels, dropping the first of them and the last logits. So it gets one more of both."""

    def padded_loss(outputs: Any, labels: torch.Tensor, **arguments: Any) -> torch.Tensor:
        if labels.shape[1] > outputs["logits"].shape[1]:
            outputs["logits"] = pad(outputs["logits"], (0, 0, 0, 1))
        return loss(outputs, labels, **arguments)

    return padded_loss


@torch.no_grad()
def check_model(model: torch.nn.Module, device: torch.device, documents: bool, loss: bool) -> None:
    """Models accept arguments that they ignore, so this tries them on five short rows.

    Rows 0 and 1 are two documents, and differ in the first. Rows 2 and 3 are the same ids as one document, and show how
    far the last logits move when nothing stands between. Row 4 repeats row 0, and shows how far rounding moves them.
    """
    ids = torch.arange(1, 1 + 2 * PROBE_LENGTH).view(2, -1)[[0, 1, 0, 1, 0]]
    ids[:, -1] = 1
    batch: MicroBatch = {"input_ids": ids.to(device), "labels": ids.flip(1).to(device)}
    if documents:
        lengths = [PROBE_LENGTH - 1, 1] * 2 + [PROBE_LENGTH] * 2 + [PROBE_LENGTH - 1, 1]
        batch["position_ids"] = torch.cat([torch.arange(length) for length in lengths]).view_as(ids).to(device)
        batch["cu_seqlens"] = torch.tensor([0, *lengths]).cumsum(0).to(device, torch.int32)
        batch["max_seqlen"] = PROBE_LENGTH
    inputs = model_inputs(batch)
    if loss:
        inputs |= {"labels": torch.full_like(batch["labels"], IGNORE), "num_items_in_batch": 1}
    else:
        del inputs["labels"]
    model.eval()  # Dropout would hide the answer, and draw random numbers that a resumed run does not.
    outputs = model(**inputs)
    model.train()
    logits = outputs["logits"].float()
    apart, joined, rounding = (logits[[0, 2, 0], -1] - logits[[1, 3, 4], -1]).abs().mean(1)
    if documents and apart > MAX_LEAK * joined + 4 * rounding:
        raise UsageError(
            "this model lets a document see the one before it, whatever position_ids and cu_seq_lens say",
            "try another attn_implementation, or accept that with separate_documents=False",
        )
    total = cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="sum")
    if loss and not torch.isclose(outputs["loss"].float(), total, rtol=0.1):  # An auxiliary loss may be in it.
        raise own_loss_needed()


def own_loss_needed() -> UsageError:
    return UsageError(
        "this model's loss ignores shift_labels or num_items_in_batch, so labels would be lost or weighted wrongly",
        "give compute_loss_func=, which must sum over the labels and divide by num_items_in_batch",
    )
