"""The posterior of a trained network, and the curvatures that it can hold."""
