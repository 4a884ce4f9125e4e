# Eigencontours on ESE-Seg, at reduced size and with the default optimizer. Training takes a few
# minutes on a CPU; docs/papers.md has its score.
#
#   keras-ese train configs/papers/eigen_ese_seg_nuclei.yaml --out runs/eigen_ese_seg_nuclei
data: $KERAS_ESE_DATA/nuclei
steps: 800
codec:
  signature: radial
  basis: eigen
  num_coefficients: 20
  num_points: 360
  center: inner
  subtract_mean: false
model:
  detector: yolo
  backbone: darknet_slim
  strides: [4, 8, 16]
  width: 32
  head_depth: 1
  shape_loss: coefficients
  pieces: dilate
  snap_steps: 0
