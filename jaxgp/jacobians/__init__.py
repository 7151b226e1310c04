"""Networks as functions of their weights, and their Jacobians, dense or layer by layer."""
