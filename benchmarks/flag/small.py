"""Foreign images caught by small networks that know nothing but their own set."""

import demur
from benchmarks import datasets
from benchmarks.flag import small_sets
from benchmarks.flag.drawings import drawings
from benchmarks.flag.exports import Served, export
from benchmarks.flag.networks import from_scratch, shipped
from benchmarks.flag.plan import Plan
from benchmarks.flag.results import Results
from demur.export.fitting.sets import Sets


def run(plan: Plan) -> None:
    """Print what each network flags of the other sets, and what digit networks flag of drawings."""
    sets = Results("Small networks: called unfamiliar")
    drawn = Results("Digit networks: drawings called unfamiliar")
    for name in plan.sets([*small_sets.FILES, "digits"]):
        if name == "digits":
            served = Served(demur.read_bundle(), shipped())
            unseen = datasets.mnist_test()
            foreign = small_sets.foreign_sets("mnist")
        else:
            training, calibration, unseen = small_sets.small_set(name)
            served = export(from_scratch(name), Sets(training, calibration))
            foreign = small_sets.foreign_sets(name)

        sets.add(name, "stated", served.stated_rate)
        sets.add(name, "false alarms", served.flagged(unseen))
        for other, examples in foreign.items():
            sets.add(name, other, served.flagged(examples))
        if name in ("mnist", "digits"):
            for kind, examples in drawings().items():
                drawn.add(name, kind, served.flagged(examples))
    sets.show()
    drawn.show()
