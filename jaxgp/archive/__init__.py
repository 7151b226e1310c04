"""The one way in which values reach a disk: posteriors, a run's steps and training checkpoints."""
