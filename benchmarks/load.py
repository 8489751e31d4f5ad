"""Load `demur serve` with wrk, beside a textbook FastAPI handler, on the paper's network."""

import argparse
import statistics

import httpx

from benchmarks.datasets import paper_bundle
from benchmarks.servers import running
from benchmarks.traffic import write_bodies, wrk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", default="2")
    parser.add_argument("--seconds", type=int, default=4, help="of each run")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    bundle, seven = str(paper_bundle()), write_bodies()
    textbook = ["uvicorn", "benchmarks.textbook:app", "--no-access-log"]
    contenders = [
        ("textbook", textbook, {}, {"form": "/form"}),
        ("textbook, tuned", textbook, {"ONE_THREAD": "1"}, {"raw": "/raw"}),
        ("demur", ["demur", "serve", bundle], {}, {"form": "/v1/predict", "raw": "/v1/predict"}),
    ]
    print(f"{'server':<17}{'body':<6}{'connections':>11}{'requests/s':>12}", end="")
    print(f"{'(range)':>16}{'p50 ms':>9}{'p99 ms':>9}{'× textbook':>12}")
    baseline: dict[int, float] = {}
    for name, arguments, environment, routes in contenders:
        arguments = [*arguments, "--workers", options.workers]
        with running(arguments, environment | {"BUNDLE": bundle}) as server:
            url = server.url
            for kind, route in routes.items():
                upload = {"content": seven} if kind == "raw" else {"files": {"file": seven}}
                assert httpx.post(url + route, trust_env=False, **upload).json()["class"] == "7"
                wrk(url + route, kind, 64, seconds=3)  # Let every worker start and warm up.
                for connections in (64, 1):
                    runs = [
                        wrk(url + route, kind, connections, options.seconds)
                        for _ in range(options.runs)
                    ]
                    assert not any(run["failures"] for run in runs)
                    rates = [run["rate"] for run in runs]
                    rate, p50, p99 = (
                        statistics.median(run[key] for run in runs)
                        for key in ("rate", "p50", "p99")
                    )
                    spread = f"({min(rates):,.0f}–{max(rates):,.0f})"
                    ratio = rate / baseline.setdefault(connections, rate)
                    print(f"{name:<17}{kind:<6}{connections:>11}{rate:>12,.0f}{spread:>16}", end="")
                    print(f"{p50:>9.2f}{p99:>9.2f}{ratio:>12.1f}", flush=True)


if __name__ == "__main__":
    main()
