import pytest

from chairlift import ChairliftError
from chairlift.actors.runtime.downloads import find_model
from chairlift.engine.benchmark.limits import Rates, count_tokens, roofline_seconds
from chairlift.engine.benchmark.traffic import Arrival, read_traffic
from chairlift.engine.benchmark.workloads import WORKLOADS, Job, WorkloadRng, cache_filling_jobs
from chairlift.engine.settings import DEFAULT_MODEL
from chairlift.engine.weights.checkpoint import read_checkpoint

EXPECTED = [Arrival(0, 374, 44), Arrival(1.5, 1313, 9)]
HEADER = "timestamp,prompt_tokens,output_tokens\n"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "traffic").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_traffic(tmp_path / "traffic")

    return read


@pytest.mark.parametrize(
    "text",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2023-11-16 18:15:46.6805900,374,44\n2023-11-16 18:15:48.1805900,1313,9",
        "\ufeffOutput Tokens;Note;Time;Prompt Tokens\r\n9;x;1,5;1.313\r\n;;;\r\n\r\n44;y;0;374\r\n",
        "Exported traffic\n\ntime_ms\tinput_length\toutput_length\n1000\t374\t44\n2500\t1313.0\t9\n",
        HEADER + '11/16/2023 11:59:59 PM, 374, 44\n11/17/2023 12:00:00.5 AM, "1,313", 9\n',
        HEADER + "01.02.2024 10:00:00,374,44\n01.02.2024 10:00:01.5,1313,9\n",
        HEADER + "2024-02-01T10:00:00Z,374,44\n2024-02-01T11:00:01.5+01:00,1313,9\n",
        HEADER + '"Feb 1, 2024 10:00:00",374,44\n1 February 2024 10:00:01.5,1313,9\n',
        "id," + HEADER + "# Warm-up, left out, as always, by us\n#1,0,374,44\n#note\n#2,1.5,1313,9\n",
        HEADER + "1700000000000,374,44\n1700000001500,1313,9\n",
        '{"time": 7.5, "input_tokens": 1313, "output_tokens": 9}\n\n'
        '{"Output_Tokens": "44", "ts": 6, "prompt_len": 374}\n',
    ],
)
def test_files_as_people_save_them_give_the_same_traffic(read, text):
    assert read(text) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "nothing is named timestamp"),
        (HEADER, "holds no requests"),
        ("time,tokens\n0,5\n", "line 1: nothing is named prompt_tokens"),
        ("time,ts,prompt_tokens,output_tokens\n", "both 'time' and 'ts'"),
        (HEADER + "0,5,5\n\n1,many,5\n", "line 4, column 'prompt_tokens': 'many' is not a whole number"),
        (HEADER + "0,5,5\n#DIV/0!,5,5\n", "line 3, column 'timestamp': '#DIV/0!'"),
        (HEADER + "0,5,-1\n", "line 2, column 'output_tokens'"),
        (HEADER + "0,1.000,1\n", "thousands"),
        (HEADER + "0,1,313,9\n", "line 2 has 4 fields"),
        (HEADER + "01/02/2024 23:59:59,5,5\n02/02/2024 00:00:01,5,5\n", "line 3.*day or its month first"),
        (HEADER + "11/16/2023 18:15,5,5\n", "line 2.*seconds"),
        (HEADER + "45246.761,5,5\n", "spreadsheet"),
        (HEADER + "soon,5,5\n", "line 2.*not a date"),
        ('{"time": 0, "prompt_tokens": 5, "output_tokens": 5}\n{"time": 1,\n', "line 2 is not a JSON object"),
        (HEADER.encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused_with_its_line_and_cause(read, text, message):
    with pytest.raises(ChairliftError, match=message):
        read(text)


def test_the_offline_workload_has_its_published_size():
    jobs = WORKLOADS["offline"](WorkloadRng.of("offline", 3, 50_000))
    assert (sum(len(job.prompt) for job in jobs), sum(job.max_tokens for job in jobs)) == (142_827, 133_966)


def test_a_seed_changes_the_tokens_and_not_the_work():
    one, other = (WORKLOADS["chat"](WorkloadRng.of("chat", seed, 50_000)) for seed in (1, 2))
    assert one != other
    assert sorted((len(j.prompt), j.max_tokens) for j in one) == sorted((len(j.prompt), j.max_tokens) for j in other)


def test_the_shared_workloads_common_prompt_is_sent_beforehand_and_left_out_of_the_limit():
    jobs = WORKLOADS["shared"](WorkloadRng.of("shared", 0, 50_000))
    assert cache_filling_jobs(jobs) == [Job(jobs[0].prompt[:2048], max_tokens=1)]
    assert count_tokens(jobs).prefill.tolist() == [2048, 2049, 2050, 2051] * 8


def test_the_limit_of_one_stream_is_the_reading_of_the_weights_for_each_token():
    config = read_checkpoint(find_model(DEFAULT_MODEL, None)).config
    rates = Rates("int16", product_flops=1e30, attention_flops=1e30, bytes_per_s=1e9, weight_bytes=2)
    assert roofline_seconds([Job([1], 11)], config, rates) == pytest.approx(10 * 2 * 134.5e6 / 1e9, rel=0.002)


def test_a_prompts_products_and_its_attention_each_count_at_the_rate_of_their_own_arithmetic():
    config = read_checkpoint(find_model(DEFAULT_MODEL, None)).config
    jobs = [Job([1] * 1000, 1)]
    products = roofline_seconds(jobs, config, Rates("int8", 1e9, 1e30, bytes_per_s=1e30, weight_bytes=1))
    attention = roofline_seconds(jobs, config, Rates("int8", 1e30, 1e9, bytes_per_s=1e30, weight_bytes=1))
    assert products == pytest.approx(1000 * 2 * 106.2e6 / 1e9, rel=0.002)
    assert attention == pytest.approx(30 * 4 * 576 * 1000 * 1001 / 2 / 1e9)
