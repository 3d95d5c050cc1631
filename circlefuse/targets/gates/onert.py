"""A fault of onert, which runs Circle files whatever target they are optimized for."""

from circlefuse.ir import require
from circlefuse.ops import FullyConnected
from circlefuse.rewrite.gates.gate import Gate
from circlefuse.rewrite.patch import Patch


class KeptAxesGate(Gate):
    judges_forms = True

    def check(self, patch: Patch) -> None:
        if self.model.format == "circle":
            before, after = (
                sum(isinstance(op, FullyConnected) and op.keeps_axes for op in ops) for ops in (patch.old, patch.new)
            )
            require(after <= before, "onert ignores a dense layer's keep_num_dims")
