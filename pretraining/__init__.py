"""The recipe for pretraining on COCO. docs/pretraining.md has the commands.

Only `models` imports keras-ese. The other modules run on a GPU machine without TensorFlow.
"""
