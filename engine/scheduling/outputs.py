"""Turns a step's result into the message for the detokenizer."""

from msgspec import structs

from chairlift.engine.encoded import PackedRequest
from chairlift.engine.errors import RequestError
from chairlift.engine.messages import Failed, Generated, StepResult
from chairlift.engine.scheduling.sequence import Sequence, Status
from chairlift.engine.scheduling.step_plan import StepPlan


def append_tokens(plan: StepPlan, result: StepResult) -> Generated:
    """Add the sampled tokens to their sequences. The caller must end the finished and the failed sequences."""
    generated = Generated()
    _report_first_tokens(plan, result, generated)
    for index in result.broken:  # The sequences that have failed, or could sample no token.
        result.tokens[index] = []
        if plan.sequences[index].status is not Status.FINISHED:
            generated.failed.append(_sampling_failure(plan.sequences[index]))
    finished = Status.FINISHED  # Looking up an enum's member is slow, and this loop runs for every token.
    for sequence, tokens in zip(plan.sequences, result.tokens, strict=True):
        if not tokens or sequence.status is finished:
            continue
        length = len(sequence.tokens)
        generated.requests.append(sequence.request)
        generated.tokens.append(tokens)
        generated.positions.append(length - sequence.prompt_tokens)
        sequence.tokens.fromlist(tokens)
        if tokens[-1] in sequence.eos_token_ids:
            generated.finished[sequence.request] = "stop"
        elif length + len(tokens) == sequence.max_length:
            generated.finished[sequence.request] = "length"
    for index, values in result.pooled.items():
        sequence = plan.sequences[index]
        if sequence.status is not finished:
            generated.pooled[sequence.request] = values
            generated.cached_tokens[sequence.request] = sequence.cached_tokens
            generated.finished[sequence.request] = "stop"
    for index, drafted in result.draft_lengths.items():
        sequence = plan.sequences[index]
        sequence.drafted += drafted
        sequence.accepted += len(result.tokens[index][1:])
        generated.drafted[sequence.request] = drafted
    generated.logprobs = {plan.sequences[index].request: logprobs for index, logprobs in result.logprobs.items()}
    return generated


def _report_first_tokens(plan: StepPlan, result: StepResult, generated: Generated) -> None:
    """At a sequence's first token, put its request, cached-token count and prompt log-probabilities in `generated`."""
    begun: dict[int, PackedRequest] = {}  # The requests whose output begins in this step.
    for index in range(len(plan.step.decodes), len(plan.sequences)):
        sequence = plan.sequences[index]
        if sequence.has_first_token or sequence.status is Status.FINISHED or index in result.broken:
            continue
        if sequence.prompt_logprobs:
            sequence.prompt_logprobs.add(result.prompt_logprobs.get(index, ()), result.prompt_ranks.get(index, ()))
        if not result.tokens[index]:
            continue
        source = sequence.source
        sequence.has_first_token = True
        packed = begun.setdefault(source.request, structs.replace(source, outputs={}, images=[]))
        packed.outputs[sequence.choice] = source.outputs[sequence.choice]
        generated.cached_tokens[sequence.request] = sequence.cached_tokens
        if sequence.disk_tokens:
            generated.disk_tokens[sequence.request] = sequence.disk_tokens
        if sequence.prompt_logprobs:
            options, _ = source.sampling.unpacked
            generated.prompt_logprobs[sequence.request] = sequence.prompt_logprobs.result(options.top_logprobs > 0)
            sequence.prompt_logprobs = None
    generated.begun = list(begun.values())


def _sampling_failure(sequence: Sequence) -> Failed:
    _, rules = sequence.source.sampling.unpacked
    if rules.token_filter:
        error = RequestError("With these allowed_token_ids and bad_words, no token may come next.")
    elif sequence.source.has_grammar:
        error = RequestError("The grammar allows no next token, or has become too complex to follow.")
    else:
        error = RequestError("The model's logits for this request were not finite.", "internal")
    return Failed(sequence.request, error.as_event(None))
