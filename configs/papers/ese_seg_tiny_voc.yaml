# ESE-Seg on YOLO-tiny. The paper reports mAP^r 30.1 at IoU .5 and 5.4 at .7 on VOC 2012 val.
# NOT RUN: the dataset and the compute were not available.
#
#   keras-ese train configs/papers/ese_seg_tiny_voc.yaml --out runs/ese_seg_tiny_voc
data: $KERAS_ESE_DATA/VOC2012
steps: 27450  # 300 epochs of 1,464 images
codec: {signature: radial, basis: chebyshev, num_coefficients: 20, num_points: 360, center: inner}
model:
  detector: yolo
  backbone: darknet_tiny
  long_side: 416
  strides: [16, 32]
  width: 256
  head_depth: 0
  anchors: [[10, 14], [23, 27], [37, 58], [81, 82], [135, 169], [344, 319]]
  shape_loss: coefficients
  pieces: dilate
  snap_steps: 0
  optimizer: sgd
  learning_rate: 0.001
  weight_decay: 0.0005
batches: {batch_size: 16, crop_size: 416, rotation: 0}
