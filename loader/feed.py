"""A rank's batches from a position on, each with the position after it."""

from collections.abc import Iterator

from loader.batches import BatchFormat, MicroBatch
from loader.order.sequence import Order
from loader.order.share import Share
from loader.state import EndSeen, SourceState

MAX_LOOKAHEAD = 16_384  # Rows that are located at a time.
MAX_LOOKAHEAD_WITH_SPANS = 512  # Finding document borders, or copying streamed rows, costs more than locating.
# What has been consumed: whole steps, micro-batches of the next, and the sources' states after the whole steps.
Position = tuple[int, int, dict[str, SourceState]]
Feed = Iterator[tuple[MicroBatch, Position]]


def make_batches(order: Order, share: Share, batch_format: BatchFormat, position: Position) -> Feed:
    """It locates one step at first, so that the first batch comes at once, and then ever more at a time."""
    step, served, sources = position
    micro_batches, count = share.batches, 1
    max_rows = MAX_LOOKAHEAD_WITH_SPANS if batch_format.needs_spans or order.streamed else MAX_LOOKAHEAD
    if not order.streamed:  # Each source costs the same few hundred NumPy calls, however few of the rows it has.
        max_rows *= min(8, 1 + len(order.sources) // 12)
    while steps := share.steps_from(step, count, order.steps):
        order.check_step(steps.start + 1)
        steps = steps[: order.max_steps - steps.start]
        # A streamed source must not wait for a window that the trainer does not need yet.
        if len(steps) > 1 and not order.stays_in_windows(sources, steps.stop):
            count = len(steps) // 2
            continue
        try:
            rows = order.read(share.rows(steps), batch_format.needs_spans)
            order.follow(steps[-1] + 1)
        except EndSeen:
            order.rebuild_mixture()
            continue
        after = order.source_states(steps[-1] + 1)
        for index, batch in enumerate(batch_format.batches(rows)):
            if index >= served:
                done, begun = divmod(index + 1, micro_batches)
                # `sources` belongs to `step`, which lies before any skipped steps.
                yield batch, (steps.start + done if done else step, begun, sources if begun else after)
        step, served, sources = steps[-1] + 1, 0, after
        count = min(4 * count, max(1, max_rows * share.ranks // share.batch_size))
