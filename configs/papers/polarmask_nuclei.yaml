# PolarMask, at reduced size and with the default optimizer. Training takes a few minutes on a CPU;
# docs/papers.md has its score.
#
#   keras-ese train configs/papers/polarmask_nuclei.yaml --out runs/polarmask_nuclei
data: $KERAS_ESE_DATA/nuclei
steps: 800
codec: {signature: radial, basis: samples, num_coefficients: 36, center: centroid}
model:
  detector: polarmask
  backbone: yolo_v8_slim
  pretrained: false
  strides: [4, 8]
  width: 32
  head_depth: 1
  shape_loss: polar_iou
  snap_steps: 0
