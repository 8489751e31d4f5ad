"""Time servers over a fixed set of images, until the last answer.

A run of a fixed length leaves out the work that is under way at its end. With slow networks that
flatters a cascade, whose hard images are the ones still waiting, and wrongs a server that decodes
ahead.
"""

import asyncio
from contextlib import ExitStack
from statistics import median
from time import perf_counter
from typing import NamedTuple

import orjson

from benchmarks.speed.contenders import Contender, its_turn
from benchmarks.speed.figures import spread
from benchmarks.traffic import Client, post
from demur.system.text import table

CONNECTIONS = 16


class Result(NamedTuple):
    name: str
    rates: list[float]
    """Images a second, in each round."""
    replies: list[dict]


def race(contenders: list[Contender], rounds: int) -> list[Result]:
    """Let each contender answer all of its raw bodies, in turn, round after round."""
    results = [Result(contender.name, [], []) for contender in contenders]
    with ExitStack() as stack:
        servers = [stack.enter_context(each.started(warm_seconds=1)) for each in contenders]
        for _ in range(rounds):
            for contender, server, result in zip(contenders, servers, results, strict=True):
                load = contender.loads["raw"]
                requests = [post(body, load.route) for body in load.bodies]
                with its_turn(server):
                    started = perf_counter()
                    replies = asyncio.run(_answer_all(server.port, requests))
                    result.rates.append(len(requests) / (perf_counter() - started))
                result.replies[:] = map(orjson.loads, replies)
    return results


def show(results: list[Result]) -> None:
    first = median(results[0].rates)
    rows = [["", "images/s", "of the first"]]
    for name, rates, _ in results:
        rows.append([name, spread(rates), f"{median(rates) / first:.2f}"])
    print(table(rows))


async def _answer_all(port: int, requests: list[bytes]) -> list[bytes]:
    replies = [b""] * len(requests)
    remaining = iter(enumerate(requests))

    async def send() -> None:
        client = Client(port)
        for row, request in remaining:
            status, replies[row] = await client.ask(request)
            while status == 503:
                await asyncio.sleep(0.1)
                status, replies[row] = await client.ask(request)
            assert status == 200, replies[row]
        client.close()

    await asyncio.gather(*(send() for _ in range(CONNECTIONS)))
    return replies
