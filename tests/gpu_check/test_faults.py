"""Each check notices the fault that it is for, and no fault costs the rest of a run."""

import math
import time
from types import SimpleNamespace

import pytest
import torch
from msgspec import structs

from chairlift.kernels.gpu.tile_table import load_table, table_path
from tests.gpu_check import correct, products, reference, sanitizer, sweep
from tests.gpu_check.__main__ import first_report
from tests.gpu_check.attention import AttentionStep, attention, heads_of
from tests.gpu_check.card import DTYPE, Card, current_chip
from tests.gpu_check.cases import Context, Figure
from tests.gpu_check.isolation import DIED, HUNG, Supervisor
from tests.gpu_check.models import saved_adapter, saved_model
from tests.gpu_check.report import Outcome, Report, describe_machine
from tests.gpu_check.trials import Trial, check, run_trials
from tests.support.checkpoints import reference_logprobs
from tests.support.shapes import SHAPES

FAULTY_CASES = """
import os, time
from tests.gpu_check.cases import Case, Figure

def works(context):
    yield Figure("speed", 1.0)

def raises(context):
    yield Figure("speed", 1.0)
    raise ValueError("the same every time")

def dies(context):
    os._exit(1)

def hangs(context):
    yield Figure("speed", 1.0)
    time.sleep(3600)

def case(name):
    subject, function, *_ = name.split()
    return Case(name, subject, globals()[function], is_baseline=subject == "baseline")
"""
FAULTY_TESTS = """
import pytest, torch
pytestmark = pytest.mark.triton

def test_spoils_its_process():
    torch.randn = None
    raise RuntimeError("an illegal address")

def test_is_innocent():
    torch.randn(1)

def test_lacks_a_library_to_compare_with():
    raise ModuleNotFoundError("No module named 'sentence_transformers'")

def test_lacks_a_needed_library():
    raise ModuleNotFoundError("No module named 'triton'")
"""


@pytest.fixture
def context(tmp_path):
    return Context(Card(), tmp_path, time_limit=600, earlier={})


@pytest.fixture
def supervise(tmp_path, monkeypatch):
    """Runs the named faulty cases, and returns the names in the order in which they began."""
    (tmp_path / "faulty_cases.py").write_text(FAULTY_CASES)
    monkeypatch.syspath_prepend(tmp_path)
    from faulty_cases import case

    def run(report, names, time_limit=600, on_save=lambda supervisor: None):
        begun = {}

        def save():
            begun.update({name: None for name, outcome in report.cases.items() if outcome.status == "unfinished"})
            on_save(supervisor)

        supervisor = Supervisor(report, save, tmp_path, deadline=math.inf)
        supervisor.run([case(name)._replace(time_limit=time_limit) for name in names])
        return list(begun)

    return run


@pytest.mark.slow
def test_a_fault_that_recurs_is_not_met_again_and_a_subject_that_hangs_goes_last(supervise):
    report = Report({})
    names = ["a hangs", "a works", "b raises 1", "b raises 2", "b raises 3", "baseline dies"]
    order = supervise(report, names, time_limit=5)
    assert order == ["a hangs", "b raises 1", "b raises 2", "baseline dies", "a works"]
    assert {name: (outcome.status, outcome.first_error) for name, outcome in report.cases.items()} == {
        "a hangs": ("failed", HUNG),
        "a works": ("passed", ""),
        "b raises 1": ("failed", "ValueError: the same every time"),
        "b raises 2": ("failed", "ValueError: the same every time"),
        "b raises 3": ("skipped", ""),
        "baseline dies": ("unavailable", ""),
    }
    assert [figure.remark.endswith(DIED) for figure in report.cases["baseline dies"].figures.values()] == [True]
    assert report.values()["b raises 1", "speed"] == 1


@pytest.mark.slow
def test_going_on_leaves_out_what_passed_and_the_deadline_keeps_a_cut_cases_figures(supervise):
    report = Report({}, {"a raises": Outcome("failed"), "b raises": Outcome("passed")})

    def pass_the_deadline_in_the_last_case(supervisor):
        if ("d hangs", "speed") in report.values():
            supervisor.deadline = time.monotonic()

    names = ["a raises", "b raises", "c works", "d hangs"]
    assert supervise(report, names, on_save=pass_the_deadline_in_the_last_case) == ["c works", "d hangs"]
    assert [report.cases[name].status for name in names] == ["failed", "passed", "passed", "unfinished"]


def test_a_report_from_another_card_or_a_damaged_one_is_refused(tmp_path):
    path = tmp_path / "report.json"
    Report(describe_machine() | {"card": "another"}).save(path)
    with pytest.raises(SystemExit, match="its card was another"):
        first_report(path)
    path.write_text("{")
    with pytest.raises(SystemExit, match="Cannot go on from"):
        first_report(path)


@pytest.mark.slow
def test_only_the_test_that_spoiled_its_process_or_lacks_a_needed_library_fails(context, tmp_path, monkeypatch):
    monkeypatch.setattr(correct, "ROOT", tmp_path)
    monkeypatch.setattr(correct, "MAX_PROCESSES", 1)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # The inner pytest would take itself for a worker.
    (tmp_path / "test_faulty.py").write_text(FAULTY_TESTS)
    (tmp_path / "test_on_import.py").write_text("""raise ModuleNotFoundError("No module named 'peft'")""")
    figures = {figure.name.rpartition("::")[2]: figure for figure in correct.run_tests(["."], context)}
    assert {name: figure.error for name, figure in figures.items() if figure.error} == {
        "test_spoils_its_process": "RuntimeError: an illegal address",
        "test_lacks_a_needed_library": "ModuleNotFoundError: No module named 'triton'",
        "pytest": "it exited with status 1",
    }
    assert (figures["tests passed"].value, figures["tests skipped"].value) == (1, 2)


def test_a_trial_fails_if_its_kernel_skips_some_keys(context):
    kernels = context.card.kernels()
    attend = kernels.rotate_and_attend

    def attend_without_the_first_values(qkv, heads, rotation, batch, plan, cache, out):
        cache[batch.block_table[0, 0], :, 1] = 0
        attend(qkv, heads, rotation, batch, plan, cache, out)

    kernels.rotate_and_attend = attend_without_the_first_values
    with pytest.raises(AssertionError, match="differs from torch"):
        check(attention(heads_of(SHAPES["toy"]), AttentionStep(sequences=1, context=70, tokens=1), kernels))


def doubling(kernels, faulty_call=None, **fields):
    """An operation in place, which is off by its last bit in one call."""
    x = torch.ones(2, 8, device=kernels.device.where)
    calls = []

    def double():
        calls.append(None)
        x.mul_(2).view(torch.int32)[0, 0] += len(calls) == faulty_call

    return Trial(double, x, expected=lambda: 2 * x, moved_bytes=x.nbytes, **fields)


def test_one_changed_bit_in_200_repeats_is_a_race(context):
    kernels = context.card.kernels()
    check(doubling(kernels), repeats=200)
    with pytest.raises(AssertionError, match="a race: 1 of 200"):
        check(doubling(kernels, faulty_call=150), repeats=200)


def test_a_failed_trial_or_baseline_costs_no_other_figure(context):
    baselines = {"broken": lambda card: 1 / 0, "sound": lambda card: 1.0}
    builders = {"first": lambda kernels: {}["key"], "second": lambda kernels: doubling(kernels, baselines=baselines)}
    failed, ours, remark, beside_peer = run_trials(builders, context)
    assert failed.error == "KeyError: 'key'"
    assert (ours.name, ours.peers) == ("second", {})
    assert "ZeroDivisionError" in remark.remark
    assert not remark.error
    assert beside_peer == structs.replace(ours, peers={"sound": 1e6 / ours.value})


def test_a_sweep_climbs_past_wrong_and_unusable_tiles_to_a_table_that_the_kernels_load(context, tmp_path, monkeypatch):
    """The clock is faked: fewer stages are faster, two do not compile, and eight warps are fastest but wrong."""
    monkeypatch.setattr(sweep, "ROUNDS", 3)
    monkeypatch.setattr(sweep, "MAX_NEIGHBOURS", None)
    seconds = []
    monkeypatch.setattr(context.card, "seconds", lambda calls: seconds[-1])

    def chosen_tiles(kernels):
        linear = kernels.pack([products.random_matrix(kernels, products.INT4, 32, 128)], [])
        return kernels.tiles.product(16, linear)

    def builder(kernels):
        tiles = chosen_tiles(kernels)
        if tiles.stages == 2:
            raise RuntimeError("it does not compile")
        seconds.append(tiles.stages / tiles.warps)
        return doubling(kernels, faulty_call=2 if tiles.warps == 8 else None)

    present = chosen_tiles(context.card.kernels())
    assert (present.stages, present.warps) == (4, 4)
    *_, figure = sweep.sweep([("product", [builder])], context)
    assert figure.peers == {"the present tiles": pytest.approx(4 / 3)}
    assert "a race" in figure.remark

    Report({}, {"sweep": Outcome("passed", figures={figure.name: figure})}).save(tmp_path / "report.json")
    table = load_table(tmp_path / table_path(current_chip()).name)
    assert chosen_tiles(context.card.kernels(tile_table=table)) == structs.replace(present, stages=3)


def test_answers_without_their_adapter_or_with_a_wrong_token_are_noticed(context):
    folder = saved_model(context, "llama-3.2-1b-2-layers")
    prompt = list(range(20))

    def faults(adapter=None, choose=torch.argmax):
        base = reference.load(context.card, folder, DTYPE)
        (logprobs,) = reference_logprobs(base, prompt, [0])
        top = logprobs.topk(20)
        answer = SimpleNamespace(
            prompt_token_ids=prompt,
            token_ids=[int(choose(logprobs))],
            top_logprobs=[list(zip(top.indices.tolist(), top.values.tolist(), strict=True))],
            options=SimpleNamespace(temperature=0),
        )
        model = reference.load_exact(context.card, folder, adapter=adapter)
        return [bool(figure.error) for figure in reference.compare_answers("toy", model, [answer])]

    assert faults() == [False, False]
    assert faults(adapter=saved_adapter(folder, 0))[0]
    assert faults(choose=torch.argmin) == [False, True]


@pytest.mark.parametrize(("status", "lines", "expected"), [
    (0, ["2 trials ran to their end", "========= ERROR SUMMARY: 0 errors"], {"value": 2, "unit": sanitizer.FINISHED}),
    (86, ["========= Invalid __global__ read", "RuntimeError: CUDA error"], {"error": "Invalid __global__ read"}),
    (1, ["AssertionError: a row differs", "========= ERROR SUMMARY"], {"error": "AssertionError: a row differs"}),
    (0, ["========= Error: process didn't terminate"], {"error": "Error: process didn't terminate"}),
    (86, ["========= Device not supported"], {"remark": "compute-sanitizer does not support this device"}),
])  # fmt: skip
def test_the_sanitizer_passes_only_a_program_that_ran_to_its_end_without_findings(status, lines, expected):
    output = "\n".join(["========= COMPUTE-SANITIZER", *lines])
    assert sanitizer.verdict("memcheck", status, output) == Figure("memcheck", details=output, **expected)
