import sys
from typing import Annotated

from circlefuse.cli import console, options, runtime_options

_STATUSES = {"passed": 0, "failed": 1, "inconclusive": 3}


def verify(
    source: options.First,
    result: options.Second,
    target: Annotated[str, options.target_option("Also compare on the runtime of this target.")] = "portable",
    requantize: options.Requantize = False,
    inputs: options.Inputs = None,
    labels: options.Labels = None,
    max_accuracy_drop: options.MaxAccuracyDrop = None,
    delegate: runtime_options.Delegate = None,
    delegate_option: runtime_options.DelegateOptions = [],
    accelerator: runtime_options.Accelerator = None,
    accelerator_option: runtime_options.AcceleratorOptions = [],
    as_json: options.Json = False,
    limit: options.Limit = [],
) -> None:
    """Check that two models compute the same.

    Exits with 1 if they do not, and with 3 if that cannot be told.
    """
    from circlefuse import api
    from circlefuse.report.verification import render_verification

    runtimes = runtime_options.runtimes(delegate, delegate_option, accelerator, accelerator_option)
    with console.working("Comparing"):
        verification = api.compare(
            source,
            result,
            inputs=inputs,
            requantize=requantize,
            target=target,
            runtimes=runtimes,
            labels=labels,
            max_accuracy_drop=max_accuracy_drop,
        )
    data = {"format": "circlefuse-verification", "version": 1, **verification.to_data()}
    console.present(data, render_verification(data), as_json)
    failure = verification.failure
    if failure and failure.allowed == 0 and not (requantize or as_json):
        console.show(["If B was made with --requantize, give that here too."])
    sys.exit(_STATUSES[verification.status])
