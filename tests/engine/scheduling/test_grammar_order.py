import pytest

from chairlift.engine.encoded import Encoded, OutputRules, PackedRequest
from chairlift.engine.messages import Capacity, StepResult
from chairlift.engine.protocol import Options
from chairlift.engine.scheduling.scheduler import Scheduler
from chairlift.engine.settings import Settings


@pytest.mark.parametrize("policy", ["fcfs", "static", "fair"])
def test_a_request_keeps_its_place_if_its_grammar_is_compiled_while_the_batch_is_full(policy):
    admitted = []

    def log(event, **fields):
        if event == "request_admitted":
            admitted.append(fields["request"])

    scheduler = Scheduler(Capacity("none", 100, 32, 1000, 1, 64), Settings("-", policy=policy), log)
    arrivals = {0: (1, None), 1: (2, "a grammar"), 4: (3, None), 5: (4, None)}
    for now in range(100):
        if now in arrivals:
            number, grammar = arrivals[now]
            request = Encoded(number, 0, [number] * 4, Options(max_tokens=10), OutputRules([], grammar))
            scheduler.add(PackedRequest.pack(request), now)
        if step := scheduler.schedule(now):
            tokens = [[5]] * (len(step.decodes) + len(step.chunks))
            scheduler.commit(StepResult(step.number, tokens, 0.01, 0, 0), now)
        for message in scheduler.grammars.take_messages(now):
            scheduler.grammar_loaded(message.request)
    assert admitted == [1, 2, 3, 4]
