"""A rival served by LitServe."""

import os
import sys
from pathlib import Path
from typing import Annotated

import orjson
from fastapi import Body
from litserve import LitAPI, LitServer

from benchmarks.speed.rivals import Rival

SETTINGS = orjson.loads(os.environ["PEER"])
BATCHED = SETTINGS["batch"] > 1


class Classify(LitAPI):
    def setup(self, device: str) -> None:
        self._rival = Rival(SETTINGS["kind"], Path(SETTINGS["folder"]), BATCHED)

    def decode_request(self, request: Annotated[bytes, Body()]) -> object:
        return self._rival.decode(request)

    def batch(self, inputs: list) -> list:
        return inputs

    def predict(self, rows: object) -> object:
        return self._rival.answer(rows) if BATCHED else self._rival.answer([rows])[0]


if __name__ == "__main__":
    api = Classify(SETTINGS["batch"], SETTINGS["wait_ms"] / 1e3 * BATCHED)
    server = LitServer(
        api, "cpu", workers_per_device=SETTINGS["workers"], timeout=False, fast_queue=True
    )
    server.run("127.0.0.1", sys.argv[-1], log_level="error", generate_client_file=False)
