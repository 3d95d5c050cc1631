import circlefuse
from circlefuse.formats.declarations import declare_name
from circlefuse.ir import Value
from circlefuse.testing import model_of


def compare(a, b, **options):
    """Compare models or expressions. Their outputs get one name, which `model_of` would take from the last op."""
    models = [circlefuse.load(model_of(side) if isinstance(side, Value) else side) for side in (a, b)]
    for ours, theirs in zip(*(model.graphs[0].outputs for model in models), strict=True):
        declare_name(theirs, ours.name)
    verification = circlefuse.compare(models[0], models[1]._copy(), **options)  # a copy is written afresh
    assert "the interface" not in [check.subject for check in verification.model]
    return verification
