import asyncio

from demur.server.inference.refusals import RefusalBrake


def test_a_flood_of_refusals_slows_down_only_while_another_model_is_busy():
    async def scenario():
        brake = RefusalBrake()
        brake.note_batch("flooded")
        flood = asyncio.gather(*(brake.hold() for _ in range(500)))
        await asyncio.sleep(0)
        alone = brake.delay()
        brake.note_batch("other")
        beside_another = brake.delay()
        await flood
        return alone, beside_another, brake.delay()

    assert asyncio.run(scenario()) == (0.05, 3, 0.05)
