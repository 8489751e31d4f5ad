"""A rival served by mosec."""

import os
from pathlib import Path

import orjson
from mosec import Server, Worker

from benchmarks.speed.rivals import Rival

SETTINGS = orjson.loads(os.environ["PEER"])
BATCHED = SETTINGS["batch"] > 1


class Classify(Worker):
    def __init__(self) -> None:
        super().__init__()
        self._rival = Rival(SETTINGS["kind"], Path(SETTINGS["folder"]), BATCHED)

    def deserialize(self, data: bytes) -> object:
        return self._rival.decode(data)

    def forward(self, data: object) -> object:
        return self._rival.answer(data) if BATCHED else self._rival.answer([data])[0]

    def serialize(self, data: object) -> bytes:
        return orjson.dumps(data)


if __name__ == "__main__":
    server = Server()
    server.append_worker(
        Classify, SETTINGS["workers"], SETTINGS["batch"], SETTINGS["wait_ms"], route="/predict"
    )
    server.run()
