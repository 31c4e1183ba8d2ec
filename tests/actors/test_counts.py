"""The usage, the metrics and the trace count the same tokens: those that the client got."""

from prometheus_client.parser import text_string_to_metric_families

from chairlift import launch
from chairlift.engine.tracing.summary import summarise
from chairlift.engine.tracing.trace import Trace
from tests.support.traces import explain


def test_tokens_after_a_stop_string_inside_an_accepted_draft_count_nowhere(tiny, tmp_path):
    with launch(tiny, device="cpu", log=tmp_path / "log") as client:
        streams = [
            list(client.stream("a" * 40, max_tokens=300, logit_bias={ord("a"): 100}, stop="a" * length))
            for length in range(100, 106)
        ]
        families = text_string_to_metric_families(client.health(metrics=True).metrics)
    metrics = {sample.name: sample.value for family in families for sample in family.samples}
    trace = Trace.read(tmp_path / "log")
    (run,) = trace.runs
    assert any(request.computed.accepted > request.client_usage.accepted for request in run.requests.values())

    tokens = sum(len(delta.token_ids) for stream in streams for delta in stream)
    usages = [stream[-1].usage for stream in streams]
    accepted = [usage.accepted_draft_tokens for usage in usages]
    assert tokens == sum(range(100, 106))
    assert all(usage.accepted_draft_tokens < usage.completion_tokens for usage in usages)
    assert [explain(trace, number)["accepted_draft_tokens"] for number in run.requests] == accepted
    summary = summarise(trace)
    assert summary["output_tokens"] == metrics["vllm:generation_tokens_total"] == tokens
    assert summary["accepted_draft_tokens"] == metrics["vllm:spec_decode_num_accepted_tokens_total"] == sum(accepted)
