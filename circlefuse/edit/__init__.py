"""Changes that alter a model's interface on purpose.

    Request ─plan─▶ Plan ─apply─▶ result
                     └───check(source, result)

A plan is plain data: which source tensor each input and output stands for, and in what form. The
edit is made from it with ops, and checked from it with numpy, so that the two share no code.
"""

from circlefuse.edit.applying import apply_plan
from circlefuse.edit.checking import check_edit
from circlefuse.edit.plan import Plan, Request
from circlefuse.edit.planning import make_plan

__all__ = ["Plan", "Request", "apply_plan", "check_edit", "make_plan"]
