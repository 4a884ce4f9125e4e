# Eigencontours on PolarMask. The paper reports AP 29.6, AP50 49.9 and AP75 30.4 on COCO 2017 val.
# NOT RUN: the dataset and the compute were not available.
#
#   keras-ese train configs/papers/eigen_polarmask_coco.yaml --out runs/eigen_polarmask_coco
data: $KERAS_ESE_DATA/coco2017
steps: 354861  # 12 epochs of 118,287 images
codec:
  signature: radial
  basis: eigen
  num_coefficients: 36
  num_points: 360
  center: centroid
  subtract_mean: false
model:
  detector: polarmask
  backbone: resnet50
  long_side: 1280
  strides: [8, 16, 32, 64, 128]
  width: 256
  head_depth: 4
  shape_loss: polar_iou
  snap_steps: 0
  optimizer: sgd
  learning_rate: 0.01
  weight_decay: 0.0001
batches: {batch_size: 4, crop_size: 1024, rotation: 0, zoom: 1, color: 0}
