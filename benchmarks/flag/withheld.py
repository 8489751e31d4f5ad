"""How well the score tells a set's own classes from one of them that export was not given."""

from benchmarks.flag import photo_sets
from benchmarks.flag.exports import flag_alone
from benchmarks.flag.networks import pretrained
from benchmarks.flag.plan import Plan
from benchmarks.flag.results import Results
from demur.evaluation.metrics import auroc
from demur.export.fitting.familiarity import score_images

_SETS = ("flowers", "steel", "imagenette")


def run(plan: Plan) -> None:
    """Withhold each class in turn, each time with the next split."""
    network = pretrained("resnet")
    results = Results("Withheld classes, on resnet: AUROC", ".3f")
    areas = []
    for name in plan.sets(_SETS):
        examples = photo_sets.photos(name)
        for turn, label in enumerate(sorted({example.label for example in examples})):
            withheld = [example for example in examples if example.label == label]
            others = [example for example in examples if example.label != label]
            given, unseen = photo_sets.split(others, turn % photo_sets.FOLDS)
            score = flag_alone(network, given).detector.score
            familiar = score_images(score, network.extractor.extract(unseen, "Unseen"))
            foreign = score_images(score, network.extractor.extract(withheld, "Withheld"))
            areas.append(auroc(familiar.scores, foreign.scores))
            results.add("demur", name, areas[-1])
    for area in areas:
        results.add("demur", "all classes", area)
    results.show()
