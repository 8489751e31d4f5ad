import asyncio
from contextlib import ExitStack

from demur.server.process.pacing import Pacer
from demur.server.process.uvicorn_server import CROWD
from tests.files import encoded
from tests.serving import head, reply


def test_a_few_requests_start_in_each_turn_and_paths_share_them():
    async def scenario():
        pacer = Pacer()
        started = []
        for path, count in ((b"/flooded", 1000), (b"/other", 3)):
            for number in range(count):
                pacer.add(path, lambda request=(path, number): started.append(request))
        await asyncio.sleep(0)
        first_turn = started.copy()
        while len(started) < 1003:
            await asyncio.sleep(0)
        return first_turn, started

    first_turn, started = asyncio.run(scenario())
    assert len(first_turn) < 100
    assert (b"/other", 2) in first_turn
    assert [number for path, number in started if path == b"/flooded"] == list(range(1000))


def test_everyone_in_a_crowd_gets_their_own_answer(server, digits, mnist):
    files = [encoded(example.source) for example in mnist[: 2 * CROWD]]
    files[-1] = files[-1].ljust(100_000, b"\0")  # This one outgrows what is held back.
    with ExitStack() as stack:
        clients = [stack.enter_context(server.send(b"")) for _ in files]
        for _ in range(2):
            server.send(head(len(files[0])) + files[0]).close()
            for client, file in zip(clients, files, strict=True):
                client.sendall(head(len(file)))
                client.sendall(file)
            answers = [reply(client)[1]["class"] for client in clients]
            assert answers == [answer["class"] for answer in digits.predict_many(files)]
