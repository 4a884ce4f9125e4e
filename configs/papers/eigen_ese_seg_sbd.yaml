# Eigencontours on ESE-Seg. The paper reports a gain over Chebyshev on SBD, without a number.
# NOT RUN: the dataset and the compute were not available.
#
#   keras-ese train configs/papers/eigen_ese_seg_sbd.yaml --out runs/eigen_ese_seg_sbd
data: $KERAS_ESE_DATA/sbd
steps: 105431  # 300 epochs of 5,623 images
codec:
  signature: radial
  basis: eigen
  num_coefficients: 20
  num_points: 360
  center: inner
  subtract_mean: false
model:
  detector: yolo
  backbone: darknet53
  long_side: 416
  strides: [8, 16, 32]
  width: 256
  head_depth: 2
  anchors: [[10, 13], [16, 30], [33, 23], [30, 61], [62, 45], [59, 119],
            [116, 90], [156, 198], [373, 326]]
  shape_loss: coefficients
  pieces: dilate
  snap_steps: 0
  optimizer: sgd
  learning_rate: 0.001
  weight_decay: 0.0005
batches: {batch_size: 16, crop_size: 416, rotation: 0}
