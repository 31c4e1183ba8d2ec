"""The scheduler's part in speculative decoding: how many drafted tokens each sequence may check in a step.

A budget counts as computed until the step's result says how many of the drafts were accepted.
"""

from chairlift.engine.messages import StepResult
from chairlift.engine.scheduling.kv_cache.paged_cache import PagedCache
from chairlift.engine.scheduling.plan import Plan

# A budget stops short of a sequence's end, so that no step is taken for its last while its count is unsure.
END_MARGIN = 3


def grant_draft_budgets(plan: Plan, min_acceptance: list[float], cache: PagedCache) -> None:
    """For a step of decodes only. `min_acceptance` has an entry for each drafted token that could pay."""
    if not min_acceptance:
        return
    plan.step.min_acceptance = min_acceptance
    for sequence in plan.sequences:
        wanted = min(len(min_acceptance), sequence.max_length - sequence.computed - END_MARGIN)
        blocks_to_spare = cache.available > len(plan.sequences)
        if sequence.computed + wanted > sequence.slots and blocks_to_spare:
            plan.step.blocks.append(cache.append_block(sequence))
        budget = min(wanted, sequence.slots - sequence.computed)
        if budget > 0:
            plan.step.draft_budget[sequence.row] = budget
            sequence.computed += budget


def return_unused_budgets(plan: Plan, result: StepResult) -> None:
    for sequence, row, tokens in zip(plan.sequences, plan.step.decodes, result.tokens, strict=True):
        if sequence.is_running:
            accepted = len(tokens) - 1
            sequence.computed -= plan.step.draft_budget.get(row, 0) - accepted
    plan.work = plan.work.with_drafts(result.drafted)
