"""Inputs of `fit`: options, batches, augmentation, optimizers and callbacks."""
