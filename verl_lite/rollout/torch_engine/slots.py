"""Decoding for packable architectures, in which sequences of any length share each forward pass."""

from array import array

import numpy as np
import torch
from torch import Tensor

from verl_lite.core.trajectory import ImageSpan, Ints
from verl_lite.models.attention import AttentionLayer
from verl_lite.models.line import Places, concat_indices
from verl_lite.models.loading import CausalLM
from verl_lite.models.packing import Packing
from verl_lite.models.routing import Routing
from verl_lite.models.transfers import to_device
from verl_lite.rollout.torch_engine.decode_step import decode_step
from verl_lite.rollout.torch_engine.graphs import DecodeGraphs, can_replay
from verl_lite.rollout.torch_engine.kv_cache import EndedTurns, SequenceCache, SlotCache, longest_match

# The cache keeps the routes as one more layer, with the model's layers in the place of heads. That way they are moved
# and reused together with a token's keys.
_ROUTES_LAYER = -1


class SlotDecoder:
    """A Decoder (see batcher.py) that keeps each live sequence in one slot of a shared KV cache.

    The live sequences always fill the first slots, so that a step attends to a view of the cache and copies nothing.
    A prompt takes over the keys and values of the longest prefix that a live sequence or an ended turn has.
    """

    def __init__(self, model: CausalLM, kept_tokens: int, routing: Routing | None = None) -> None:
        self._model = model
        self._device = model.device
        self._routing = routing
        self._cache = SlotCache()
        self._ended = EndedTurns(kept_tokens)
        self._tokens: dict[int, array[int]] = {}  # for each live sequence, its tokens that are in the cache
        self._slots: list[int] = []  # the sequence in each slot
        self._graphs = DecodeGraphs(model, self._cache) if can_replay(model) else None

    def expect(self, sequences: int, longest: int) -> None:
        if self._graphs:  # Each growth of the cache would make them record again.
            self._cache.reserve(sequences, longest)

    def prefill(self, prompts: dict[int, Ints], images: dict[int, tuple[ImageSpan, ...]] | None = None) -> Tensor:
        assert not images, "Prefixes are matched by their ids alone, so no family that takes images is packable."
        rows = [tokens.astype(np.int32, copy=False) for tokens in prompts.values()]
        lengths = [*map(len, rows), *map(len, self._tokens.values())]
        self._cache.reserve(slots=len(lengths), length=max(lengths))
        layout = self._lay_out(rows)
        for sequence, row in zip(prompts, rows, strict=True):
            self._slots.append(sequence)
            self._tokens[sequence] = array("i", row.tobytes())

        # Equal prompts end at the same place, whose logits are computed once.
        last_places, index_of_row = layout.last_places.unique(return_inverse=True)
        output = self._model(
            layout.input_ids,
            position_ids=layout.position_ids,
            layout=layout,
            use_cache=False,
            logits_to_keep=last_places,
        )
        if self._routing:
            layout.store(_ROUTES_LAYER, self._routing.routes().transpose(0, 1)[None])
        logits: Tensor = output.logits[0, index_of_row]
        return logits

    def decode(self, tokens: dict[int, int]) -> Tensor:
        for sequence, token in tokens.items():
            self._tokens[sequence].append(token)
        lengths = [len(self._tokens[sequence]) for sequence in self._slots]
        self._cache.reserve(slots=len(self._slots), length=max(lengths))

        token_ids = [tokens[sequence] for sequence in self._slots]
        positions = [length - 1 for length in lengths]
        logits = self._graphs.step(token_ids, positions) if self._graphs else self._step(token_ids, positions)
        slot_of = {sequence: slot for slot, sequence in enumerate(self._slots)}
        return logits[to_device([slot_of[sequence] for sequence in tokens], torch.long, self._device)]

    def routes(self, sequence: int) -> Tensor:
        [routes] = self._cache.layer(_ROUTES_LAYER)
        return routes[self._slots.index(sequence), :, : len(self._tokens[sequence])].transpose(0, 1)

    def release(self, sequences: set[int], may_continue: set[int]) -> None:
        for slot in reversed(range(len(self._slots))):
            sequence = self._slots[slot]
            if sequence not in sequences:
                continue
            tokens = self._tokens.pop(sequence)
            if sequence in may_continue:
                self._ended.add(tokens.tobytes(), self._cache.view(slot, len(tokens)))
            # The sequence in the last slot moves into the gap.
            last_sequence = self._slots.pop()
            if slot < len(self._slots):
                self._cache.move(source=len(self._slots), target=slot, length=len(self._tokens[last_sequence]))
                self._slots[slot] = last_sequence

    def forget(self) -> None:
        self._ended.entries.clear()

    def _step(self, token_ids: list[int], positions: list[int]) -> Tensor:
        """Add a token to each live slot, and return the logits in the order of the slots."""
        inputs = to_device(token_ids + positions, torch.long, self._device).view(2, -1)
        logits = decode_step(self._model, self._cache, inputs)
        if self._routing:
            [routes] = self._cache.layer(_ROUTES_LAYER)
            slots = torch.arange(len(positions), device=self._device)
            routes[slots, :, inputs[1]] = self._routing.routes()
        return logits

    def _lay_out(self, rows: list[Ints]) -> "_PrefillLayout":
        """Find the longest cached prefix of each new prompt, and pack what remains of the prompts into one line."""
        live_slots = {self._tokens[sequence].tobytes(): slot for slot, sequence in enumerate(self._slots)}
        cached_sequences = sorted({*live_slots, *self._ended.entries})
        # A prompt's last token is always computed, since it gives the logits.
        matches = [longest_match(row[:-1], cached_sequences) for row in rows]

        # Several prompts may match one cached sequence. In sorted order, the longest of their matches comes last.
        needed_lengths = {cached: length for length, cached in sorted(matches) if length}
        prefixes = []
        first_places = {}
        next_place = 0
        for cached, length in needed_lengths.items():
            if cached in live_slots:
                layers = self._cache.view(live_slots[cached], length)
            else:
                layers = self._ended.entries[cached]
            prefixes.append((layers, length))
            first_places[cached] = next_place
            next_place += length

        known = [first_places.get(cached, 0) + np.arange(length) for length, cached in matches]
        return _PrefillLayout(rows, self._device, known, prefixes, self._cache, first_slot=len(self._slots))


class _PrefillLayout(Packing):
    """The attention layout of new prompts. It puts the cached prefixes before the line, and fills each row's slot."""

    def __init__(
        self,
        rows: list[Ints],
        device: torch.device,
        known: list[Places],
        prefixes: list[tuple[SequenceCache, int]],
        cache: SlotCache,
        first_slot: int,
    ) -> None:
        """Each of `prefixes` comes with the number of its tokens that are used. `known` is as for Packing."""
        past = sum(length for _, length in prefixes)
        super().__init__(rows, device, known, past)
        self.last_places = concat_indices([places[-1:] - past for places in self.rows], device)  # within the line
        self._prefixes = prefixes
        self._cache = cache
        # For each token of each row: its slot and position in the cache, and the place that it is copied from.
        slots = [np.full(len(row), slot) for slot, row in enumerate(rows, start=first_slot)]
        self._slots = concat_indices(slots, device)
        self._positions = concat_indices([np.arange(len(row)) for row in rows], device)
        self._places = concat_indices(self.rows, device)

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = self.store(layer.index, key, value)
        return super().attend(layer, query, key, value)

    def store(self, layer: int, *new_tensors: Tensor) -> list[Tensor]:
        """Put the cached prefixes before each of a layer's tensors, write the results to the slots, and return them.

        The tensors are [1, heads, tokens, dim]. They are the layer's keys and values, or the routes alone.
        """
        whole_tensors = []
        for index, new in enumerate(new_tensors):
            prefixes = [layers[layer][index][None, :, :length] for layers, length in self._prefixes]
            whole_tensors.append(torch.cat([*prefixes, new], dim=2))
        for cached, whole in zip(self._cache.layer(layer, *whole_tensors), whole_tensors, strict=True):
            cached[self._slots, :, self._positions] = whole[0].transpose(0, 1)[self._places]
        return whole_tensors
