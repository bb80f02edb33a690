"""TokenLoader: this rank's share of one global sequence of rows."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from corpus_cli.core.errors import UsageError
from corpus_cli.core.settings import Network, parse_size, require
from loader import state as states
from loader.arguments import MAX_SIZE
from loader.batches import BatchFormat, MicroBatch
from loader.decoding import Decoder
from loader.feed import Feed
from loader.opening import open_sources
from loader.options import Options, flags_as_arguments
from loader.order import provenance
from loader.order.ranks import Ranks
from loader.order.schedule import Schedule, Scheduled
from loader.order.sequence import Order, Phases, ValidationOrder, make_plan
from loader.order.share import Share
from loader.prefetch import usable_device
from loader.source import Source, StrPath, named_sources

_NO_END = "this TokenLoader has no known end; give it steps="
_NO_DATALOADER = "a TokenLoader makes its own batches and shares them among ranks; loop over it, with no DataLoader"


class TokenLoader:
    """An iterable of batches, the same on any number of GPUs. A batch is a dict with `input_ids` and `labels`.

    Args:
        sources: A path, a `Source`, or a dict of them by name. A lone source is named "data".
        context_length: Tokens in a row. Like the two batch sizes, it is a number or a dict from steps to numbers.
        global_batch_size: Rows in a step, over all ranks: 512, or as in {0: 256, 1000: 512}.
        seed: Seeds the shuffle of each pass, together with the source's name.
        max_context_length: Spans of this length are shuffled, and `context_length` may be any divisor of it.
        micro_batch_size: Rows in a batch. It must divide a rank's share of a step, which is the default.
        rank: This process's data-parallel rank. By default that of the process group, else the launcher's.
        world_size: The number of data-parallel ranks, found in the same way.
        packing: "concat" cuts the documents every `context_length` tokens; "best_fit" keeps them whole, and pads.
        steps: The step to stop before. By default the run ends only at a source's cap.
        device: Where batches are put. With any device, a thread makes them ahead.
        split: "train", or "validation" for one pass in stored order on each loop.
        drop_last: Of the validation split: drop the last, partial step instead of padding it.
        lock: A lock file that the workspace must match. In a mixture, give each `Source` its own.
        verify: Check every byte that is served against its checksum. Remote sources always do.
        skip: Steps to leave out, as in [(1000, 1010)] for 1000 to 1009. The others keep their numbers and rows.
        exclude: Documents to take out, by name: a list, a file, or a dict of those by source. Nothing else moves.
        phases: New weights from a step on, as in {9000: {"web": 0.3}}.
        weights_in: Whether weights are shares of "tokens" or of "documents".
        shift_labels: Whether a label is the next token. Give False to a model that shifts labels itself.
        position_ids: Add `position_ids`, which start from 0 with each row and each document.
        document_ids: Add `document_ids`: 0, 1, 2... within each row, and -1 on padding.
        cu_seqlens: Add `cu_seqlens` and `max_seqlen`, for attention over sequences of different lengths.
        mask_across_documents: Make a label -100 where it would be the first token of another document.
        contiguous: With False, `input_ids` and `labels` may be views of one tensor, which is faster.
        tokenizer: For raw sources: a Hub name, a tokenizer.json, a folder or "bytes". By default, the workspaces'.
        eos_token: The token that ends a document, if the tokenizer's configs name none or another.
        bos_token: A token to put before each document.
        engine: What tokenizes raw sources: "tokenizers", "gigatoken", or "auto" for the fastest that fits.
        cache_dir: For streamed blocks and large packing indexes. By default $CORPUS_CACHE, else ~/.cache/corpus.
        cache_limit: The most that streamed blocks may take, in bytes or as in "50GiB".
        block_size: The text in one block of a raw source, whatever the sizes of its files. It is part of the order.
        shuffle_window: The blocks of a raw source whose rows are shuffled together. It is part of the order.
        prefetch: The windows of blocks to build ahead.
        patience: Seconds to keep trying through a network outage. By default 600, unless `retries` is given.
        retries: Tries after a network fault, counted since the last progress.
        timeout: Seconds to wait for a silent server.
        order_version: 2 carries rounding across changes of weights and sizes streamed windows by their text, and 1
            does neither. By default a new run takes 2, and a resumed one its state's.
    """

    @flags_as_arguments()
    def __init__(
        self,
        sources: StrPath | Source | Mapping[str, StrPath | Source],
        context_length: Scheduled = 2048,
        global_batch_size: Scheduled = 512,
        seed: int = 0,
        *,
        max_context_length: int | None = None,
        micro_batch_size: Scheduled | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        packing: str = "concat",
        steps: int | None = None,
        device: str | int | torch.device | None = None,
        split: str = "train",
        drop_last: bool = False,
        lock: StrPath | None = None,
        verify: bool = False,
        skip: Iterable[tuple[int, int] | range] = (),
        exclude: StrPath | Iterable[str] | Mapping[str, StrPath | Iterable[str]] | None = None,
        phases: Phases | None = None,
        weights_in: str = "tokens",
        shift_labels: bool = True,
        position_ids: bool = False,
        document_ids: bool = False,
        cu_seqlens: bool = False,
        mask_across_documents: bool = False,
        contiguous: bool = True,
        tokenizer: StrPath | None = None,
        eos_token: str | None = None,
        bos_token: str | None = None,
        engine: str = "auto",
        cache_dir: StrPath | None = None,
        cache_limit: int | str | None = None,
        block_size: int | str = "32MiB",
        shuffle_window: int = 4,
        prefetch: int = 1,
        patience: float | None = None,
        retries: int | None = None,
        timeout: float = Network().timeout,
        order_version: int | None = None,
    ) -> None:
        schedule = Schedule.of(context_length, global_batch_size, max_context_length)
        self._ranks = Ranks.of(rank, world_size)
        self.rank, self.world_size = self._ranks.rank, self._ranks.size
        self._share = Share.of(self.rank, self.world_size, micro_batch_size, steps, skip)
        fits = self._share.largest_batch(schedule) <= MAX_SIZE or not cu_seqlens
        require(fits, "cu_seqlens is int32, and a batch has more tokens than that holds; lower micro_batch_size")
        device, named = usable_device(device), named_sources(sources, lock)
        options = Options(
            context_length=schedule.span,
            packing=packing,
            seed=seed,
            split=split,
            exclude=exclude,
            verify=bool(verify),
            tokenizer=tokenizer,
            eos_token=eos_token,
            bos_token=bos_token,
            engine=engine,
            cache_dir=cache_dir,
            cache_limit=None if cache_limit is None else parse_size(cache_limit),
            block_size=parse_size(block_size),
            shuffle_window=shuffle_window,
            prefetch=prefetch,
            network=Network(retries, timeout, patience=patience),
        )
        opened, vocabulary = open_sources(named, options)
        self.vocab_size, self.eos_id = vocabulary.size, vocabulary.eos_id
        plan = make_plan(named, opened, phases or {}, weights_in, schedule.span)
        if split == "train":
            self._order = Order(opened, plan, schedule, order_version)
        else:
            self._order = ValidationOrder(opened, plan, schedule, order_version, drop_last)
        is_enough = self._order.steps != 0
        require(is_enough, "the data is too short for one batch; lower global_batch_size or context_length")
        extras = shift_labels, position_ids, document_ids, cu_seqlens, mask_across_documents, contiguous
        span_format = BatchFormat(schedule.span, 1, np.dtype(vocabulary.dtype), *map(bool, extras))
        self._feed = Feed(self._order, self._share, span_format, self.eos_id, device)
        self._decoder = Decoder(vocabulary, opened, options)
        self._settings = states.settings_of(options.seed, packing, split, vocabulary.identity)

    @property
    def step(self) -> int:
        """The step that the next batch belongs to."""
        return self._feed.step

    @property
    def context_length(self) -> int:
        """Like the next three properties, it describes the next batch."""
        return self._order.schedule.at(self.step).context_length

    @property
    def global_batch_size(self) -> int:
        return self._order.schedule.at(self.step).batch_size

    @property
    def micro_batch_size(self) -> int:
        return self._share.shape(self._order.schedule, self.step).micro_batch_size

    @property
    def accumulation_steps(self) -> int:
        return self._share.shape(self._order.schedule, self.step).accumulation_steps

    def __len__(self) -> int:
        """The batches that this rank gets in the whole run."""
        if (count := self._share.count(self._order.schedule, self._order.steps)) is None:
            raise TypeError(f"{_NO_END}. If a DataLoader asks: {_NO_DATALOADER}")
        return count

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: object) -> NoReturn:
        raise UsageError(f"{_NO_DATALOADER}. To go to a step, call seek(step)")

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a TokenLoader cannot be pickled; save its state_dict(). For workers: {_NO_DATALOADER}")

    def __iter__(self) -> Generator[MicroBatch, None, None]:
        """Goes on from where the loader stands. The validation split starts over each time."""
        require(not torch.utils.data.get_worker_info(), f"each worker would repeat the data: {_NO_DATALOADER}")
        return self._feed.loop(self._ranks)

    def by_step(self) -> Iterator[tuple[int, list[MicroBatch]]]:
        """The same batches a step at a time: its number, and a list of this rank's batches."""
        return self._feed.by_step(iter(self))

    def close(self) -> None:
        """End the background threads and let go of cached blocks. Leaving a `for` loop does this too."""
        self._feed.close()

    def state_dict(self) -> dict[str, Any]:
        """The whole steps consumed, the same on every rank. A step that was begun is served again on resuming."""
        step, _, sources = self._feed.position
        return states.dump(states.State(step, self._settings, sources, self._order.plans, self._order.schedule.sizes))

    def load_state_dict(self, state: Mapping[str, Any], remix: bool = False) -> None:
        """Go on from a state. `remix=True` accepts other sizes, weights, phases, caps or sources from its step on."""
        saved = states.parse(state)
        states.check_settings(saved, self._settings)
        self._feed.restart()
        self._order.resume(saved, remix)
        self.seek(saved.step)

    def seek(self, step: int) -> None:
        """Make `step` the next one, in constant time. A streamed source can go only where it has been."""
        self._feed.seek(self._order.checked_step(step))

    def plan(self, steps: int | None = None) -> dict[str, dict[str, Any]]:
        """For each source over the first `steps` steps: rows, tokens, passes, runs_out_at and capped_at."""
        return provenance.plan(self._order, self._share.end if steps is None else steps)

    def provenance(self, step: int, text: bool = False) -> list[dict[str, Any]]:
        """Each stretch of a document in the step's global batch: row, start, tokens, source, url, record, document.

        `text=True` adds its `text`, and its `offset` in the document, in tokens.
        """
        with self._feed.paused():
            return provenance.provenance(self._order, step, self._decoder if text else None)

    def steps_of(self, document: str, steps: int | range | None = None, *, source: str | None = None) -> list[int]:
        """The sorted steps that hold a document, among the first `steps` or in a range. `source` asks only that one."""
        from loader.order.tracing import steps_of

        with self._feed.paused():
            return steps_of(self._order, document, source, self._share.end if steps is None else steps)

    def decode(self, ids: Any) -> Any:
        """The text of a row of ids, or a list of texts for a batch. Special tokens are shown, and -100 is left out."""
        return self._decoder.decode(ids)

    def stats(self) -> dict[str, float]:
        """This process's waits and its use of the cache."""
        return self._feed.stats()
