"""Tensors of more than four dimensions, which GPUs, NPUs and many kernels do not take."""

from circlefuse.rewrite import Rule
from circlefuse.rules.rank import pixels, regions

# A pass that goes backward meets a chain that one op can replace before it meets the first op of its region.
# Moves of pixels are fused in an earlier pass too. One that has come about since must not be taken apart here.
LOWER_RANK: tuple[Rule, ...] = (pixels.fuse_pixel_moves, regions.lower_rank, regions.lower_volumes)
