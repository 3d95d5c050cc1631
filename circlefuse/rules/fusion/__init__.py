"""Batch norm, residual sums and activations, folded into linear ops."""
