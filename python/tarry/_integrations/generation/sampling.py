"""Greedy search and sampling, as Transformers' `_sample` does them, in two replays for each token.

That loop records some sixty small ops between the model's steps, on a sequence that grows. Here the
sequence has spare room, and one captured function does all but other processors and criteria.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import generation as stock

from _tarry.native import is_on_device
from tarry._integrations.generation.caches import capacity_for
from tarry._integrations.generation.decoder import Decoder, captured_for
from tarry._integrations.generation.filters import suppressed

_PREPARATION = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
# Their effects do not depend on the length of the sequence, nor on repeats of a token in it.
_TIMELESS = (
    stock.EpsilonLogitsWarper,
    stock.InfNanRemoveLogitsProcessor,
    stock.LogitNormalization,
    stock.MinPLogitsWarper,
    stock.SuppressTokensLogitsProcessor,
    stock.TemperatureLogitsWarper,
    stock.TopKLogitsWarper,
    stock.TopPLogitsWarper,
    stock.TypicalLogitsWarper,
)


def fits(model: Any, input_ids: Tensor, config: Any, given: dict[str, Any]) -> bool:
    """Whether each step's inputs follow from the last one's by Transformers' usual rule."""
    return (
        all(
            getattr(getattr(model, name), "__func__", None) is getattr(stock.GenerationMixin, name)
            for name in _PREPARATION
        )
        and is_on_device(input_ids)
        and (input_ids.dim(), input_ids.dtype) == (2, torch.int64)
        and input_ids.shape[1] > 0
        and not config.output_hidden_states
        and not any(name.endswith("token_type_ids") for name in given)
        and not model.is_remote_code()
    )


class _Suppress(NamedTuple):
    tokens: Tensor

    def __call__(self, _: Tensor, scores: Tensor) -> Tensor:
        return suppressed(scores, self.tokens)


def _timeless_forms(processors: Any, length: int) -> list[Any] | None:
    """Return processors that do what these do at this length, whatever sequence they are given."""
    forms: list[Any] = []
    for each in processors:
        kind = type(each)
        if kind is stock.MinLengthLogitsProcessor:
            forms += [_Suppress(each.eos_token_id)] * (length < each.min_length)
        elif kind is stock.MinNewTokensLengthLogitsProcessor:
            forms += [_Suppress(each.eos_token_id)] * (
                length - each.prompt_length_to_skip < each.min_new_tokens
            )
        elif kind in _TIMELESS or (
            kind is stock.RepetitionPenaltyLogitsProcessor and each.prompt_ignore_length is None
        ):
            forms.append(each)
        elif not _is_idle(each, length):
            return None
    return forms


def _is_idle(processor: Any, length: int) -> bool:
    """Whether it is one of those that act at one length, and that is another."""
    kind = type(processor)
    if kind is stock.SuppressTokensAtBeginLogitsProcessor:
        return bool(length != processor.begin_index)
    if kind is stock.ForcedEOSTokenLogitsProcessor:
        return bool(length != processor.max_length - 1)
    return kind is stock.ForcedBOSTokenLogitsProcessor and length != 1


class _State(NamedTuple):
    """The tensors that `choose` updates in place, and its settings."""

    ids: Tensor  # the sequences, and then repeats of their first tokens
    length: Tensor
    unfinished: Tensor
    end_tokens: tuple[Tensor, ...]
    padding: Tensor | None  # for the sequences that have finished
    samples: bool


class _Choice(NamedTuple):
    tokens: Tensor  # as a column
    positions: Tensor | None
    is_finished: Tensor
    logits: Tensor | None
    scores: Tensor | None


def choose(
    state: _State,
    logits: Tensor,
    processors: list[Any],
    positions: Tensor | None,
    keeps_scores: bool,
) -> _Choice:
    scores = logits = logits[:, -1].to(torch.float32, copy=True)
    for processor in processors:
        scores = processor(state.ids, scores)
    tokens = scores.softmax(-1).multinomial(1) if state.samples else scores.argmax(-1, keepdim=True)
    if state.padding is not None:
        tokens = torch.where(state.unfinished[:, None], tokens, state.padding)
    state.ids.index_copy_(1, state.length, tokens)
    state.length.add_(1)
    for end_tokens in state.end_tokens:
        state.unfinished.logical_and_(~torch.isin(tokens[:, 0], end_tokens))
    kept = (logits, scores) if keeps_scores else (None, None)
    return _Choice(
        tokens, None if positions is None else positions + 1, ~state.unfinished.any(), *kept
    )


def _with_room(ids: Tensor) -> Tensor:
    length = ids.shape[1]
    return torch.cat([ids, ids[:, :1].expand(-1, capacity_for(length + 1) - length)], 1)


def _first_state(input_ids: Tensor, criteria: Any, config: Any) -> _State:
    device, has_end = input_ids.device, any(hasattr(each, "eos_token_id") for each in criteria)
    return _State(
        ids=_with_room(input_ids),
        length=torch.tensor([input_ids.shape[1]], device=device),
        unfinished=torch.ones(len(input_ids), dtype=torch.bool, device=device),
        end_tokens=tuple(
            each.eos_token_id.to(device)
            for each in criteria
            if type(each) is stock.EosTokenCriteria
        ),
        padding=config._pad_token_tensor.to(device) if has_end else None,
        samples=bool(config.do_sample),
    )


def _criteria_to_call(criteria: Any, length: int) -> list[Any]:
    """Leave out those that `choose` applies, and those that can only say no."""

    def is_settled(each: Any) -> bool:
        if type(each) is stock.MaxLengthCriteria:
            return bool(length < min(each.max_length, each.max_position_embeddings or math.inf))
        return type(each) is stock.EosTokenCriteria

    return [each for each in criteria if not is_settled(each)]


def _inputs_like(model: Any, input_ids: Tensor, given: dict[str, Any]) -> dict[str, Any]:
    """Return those of the second step, but for its tokens and positions."""
    updated = model._update_model_kwargs_for_generation(
        {}, dict(given), model.config.is_encoder_decoder
    )
    # Given a static cache, it would make the mask for one length.
    del updated["cache"]
    return model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **updated)  # type: ignore[no-any-return]


def sample(
    model: Any,
    decoder: Decoder,
    input_ids: Tensor,
    logits: Tensor,
    given: dict[str, Any],
    arguments: dict[str, Any],
) -> Any:
    """`logits` are the prompt's, `given` is for the model, and `arguments` are `_sample`'s."""
    config, streamer = arguments["generation_config"], arguments.get("streamer")
    processors, criteria = arguments["logits_processor"], arguments["stopping_criteria"]
    keeps_scores = bool(
        config.return_dict_in_generate and (config.output_scores or config.output_logits)
    )
    all_scores: tuple[Any, ...] | None = () if keeps_scores and config.output_scores else None
    all_logits: tuple[Any, ...] | None = () if keeps_scores and config.output_logits else None
    prefix = "decoder_" * model.config.is_encoder_decoder
    positions = given.get(prefix + "position_ids")
    positions = (
        None
        if positions is None
        else positions[..., -1:].to(input_ids.device).clone(memory_format=torch.contiguous_format)
    )
    inputs = _inputs_like(model, input_ids, given)
    state, length = _first_state(input_ids, criteria, config), input_ids.shape[1]
    chosen, logits = captured_for(model, choose), logits[:, -1:]

    while True:
        if length == state.ids.shape[1]:
            state = state._replace(ids=_with_room(state.ids))
        if (forms := _timeless_forms(processors, length)) is not None:
            choice = chosen(state, logits, forms, positions, keeps_scores)
        else:
            raw = logits[:, -1].to(torch.float32, copy=True)
            scores = processors(state.ids[:, :length].clone(), raw)
            choice = chosen(state, scores[:, None], [], positions, keeps_scores)._replace(
                logits=raw
            )
        length += 1
        all_scores = None if all_scores is None else (*all_scores, choice.scores)
        all_logits = None if all_logits is None else (*all_logits, choice.logits)
        is_finished = choice.is_finished
        for criterion in _criteria_to_call(criteria, length):
            is_done = criterion(state.ids[:, :length].clone(), all_scores)
            is_finished = ~state.unfinished.logical_and_(
                ~(torch.zeros_like(state.unfinished) | is_done)
            ).any()
        if streamer is not None:
            streamer.put(choice.tokens.cpu()[:, 0])
        if is_finished:
            break
        inputs[prefix + "input_ids"] = choice.tokens
        if (positions := choice.positions) is not None:
            inputs[prefix + "position_ids"] = positions
        logits = decoder(inputs, max(config.max_length - length, 1))["logits"]

    if streamer is not None:
        streamer.end()
    sequences = state.ids[:, :length].clone()
    if not config.return_dict_in_generate:
        return sequences
    kind = stock.GenerateEncoderDecoderOutput if prefix else stock.GenerateDecoderOnlyOutput
    return kind(sequences=sequences, scores=all_scores, logits=all_logits, cache=decoder.cache)
