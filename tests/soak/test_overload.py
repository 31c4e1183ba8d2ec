from chairlift import launch
from chairlift.bin.load_generator import measure, over_zeromq
from chairlift.engine.benchmark.workloads import Job, WorkloadRng, poisson


async def test_at_ten_times_its_capacity_the_excess_is_refused_and_nothing_is_lost(size):
    dice, output, seconds = WorkloadRng.of("overload", 0, 30_000), 32, size(2, 60)
    with launch(device="cpu", max_queued_requests=size(32, 192)) as engine:
        async with over_zeromq(engine.endpoint, {}) as (send, _):
            peak = await measure([Job(dice.prompt(32), output) for _ in range(size(16, 96))], send)
            rate = 10 * peak["requests"] / peak["seconds"]
            flood = await measure(
                poisson([Job(dice.prompt(32), output) for _ in range(int(rate * seconds))], rate, dice), send
            )
    assert flood["failed"] > 0
    assert "Retry later" in flood["first_error"]
    assert flood["output_tokens"] == output * (flood["requests"] - flood["failed"])
    speeds = f"{flood['output_tokens_per_s']:.0f} tokens/s against a peak of {peak['output_tokens_per_s']:.0f}"
    print(f"\n{rate:.0f} requests/s offered: {speeds}, and {flood['failed']} of {flood['requests']} refused")
