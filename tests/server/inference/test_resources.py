import asyncio
import select
import tracemalloc
import weakref

import orjson
import pytest
from PIL import Image

from demur.bundle.locations import artifacts_folder
from demur.errors import OverloadedError
from demur.schema import Options
from demur.server.http.intake import Claim, Intake
from demur.server.inference.footprints import answer_bytes
from demur.server.inference.resources import Resources
from demur.server.inference.served_model import ServedModel
from demur.server.inference.version import ModelVersion
from demur.server.metrics import Metrics
from demur.server.settings import Settings
from tests.files import encoded
from tests.serving import Server, batch_request, wait_until

pytestmark = pytest.mark.slow

SEVEN = (artifacts_folder() / "samples/seven.png").read_bytes()


@pytest.fixture
def resources():
    return Resources(Settings(memory_mib=16), 1, Metrics())


@pytest.fixture
def model(digits, resources):
    return ServedModel(ModelVersion(digits, resources.metrics), resources)


@pytest.mark.parametrize("options", [{}, {"logits": True, "coverage": 0.99}])
def test_the_estimate_of_an_answer_covers_it_and_its_json(digits, options):
    list(digits.predict_many([SEVEN], **options))
    tracemalloc.start()
    answers = list(digits.predict_many([SEVEN] * 50, **options))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    needed = (held + 2 * len(orjson.dumps(answers))) / 50
    assert needed <= answer_bytes(digits.task, Options(**options)) <= 2.5 * needed


def test_large_answers_hold_memory_until_their_request_ends(model, resources):
    async def scenario():
        answered = asyncio.Queue()
        sent = asyncio.Event()

        async def request():
            answered.put_nowait(await model.predict([SEVEN] * 400, Options(), False, ""))
            await sent.wait()

        requests = [asyncio.create_task(request()) for _ in range(20)]
        await answered.get()
        # The budget has room for one of these, and its backlog for some more.
        assert resources.answer_memory.used == 400 * model.version.answer_bytes(Options())
        with pytest.raises(OverloadedError):
            await requests[-1]
        (small,) = await model.predict([SEVEN], Options(), True, "")
        assert small["class"] == "7"
        assert answered.empty()

        for waiting in requests[2:]:
            waiting.cancel()
        sent.set()
        await asyncio.gather(*requests, return_exceptions=True)
        assert len(answered.get_nowait()) == 400
        assert resources.answer_memory.used == 0

    asyncio.run(scenario())


def test_a_batch_with_many_samples_waits_for_working_memory(model, resources):
    async def scenario():
        async with resources.working_memory.holding(1, "another model"):
            many = Options(samples=100_000)
            waiting = asyncio.create_task(model.predict([SEVEN], many, True, ""))
            for _ in range(20):
                await model.predict([SEVEN], Options(), True, "")
            assert resources.working_memory.used == 1
            assert not waiting.done()
        (answer,) = await waiting
        assert answer["class"] == "7"
        assert resources.working_memory.used == 0

    asyncio.run(scenario())


@pytest.mark.parametrize("size", [50_000, 200_000])
def test_one_models_bodies_leave_room_for_anothers(size):
    intake = Intake(60_000_000, body_seconds=1)

    def fill(owner):
        for count in range(1000):
            try:
                Claim(intake, size, owner).try_grow(size)
            except OverloadedError:
                return count
        return None

    flooded = fill("flooded")
    assert fill("other") >= flooded // 5


def test_batches_of_photos_for_one_model_get_no_other_photo_refused(mlp_bundle, tmp_path):
    for name in ("flooded", "other"):
        (tmp_path / name).symlink_to(mlp_bundle)
    photo = encoded(Image.new("1", (2000, 1500)))
    batch = batch_request(photo, 1000, "/v1/models/flooded/predict/batch")
    with (
        Server(tmp_path, "--memory-mib", 128) as server,
        server.send(batch) as first,
        server.send(batch) as second,
    ):
        wait_until(lambda: server.metric("demur_predictions_total") > 0)
        for name in ("other", "flooded") * 3:
            assert server.http.post(f"/v1/models/{name}/predict", content=photo).status_code == 200
        finished, _, _ = select.select([first, second], [], [], 0)
        assert not finished


def test_only_the_latest_noise_that_a_caller_asked_for_is_kept(digits):
    head = digits.task.calibrated.head
    usual = head.noise()
    earlier = weakref.ref(head.noise(5000))
    assert head.noise(5001) is head.noise(5001)
    assert earlier() is None
    assert head.noise() is usual
