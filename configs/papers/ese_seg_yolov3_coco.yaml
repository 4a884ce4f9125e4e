# ESE-Seg on YOLOv3. The paper reports AP50 48.7 and AP75 22.4 on COCO 2017 val. NOT RUN: the
# dataset and the compute were not available.
#
#   keras-ese train configs/papers/ese_seg_yolov3_coco.yaml --out runs/ese_seg_yolov3_coco
data: $KERAS_ESE_DATA/coco2017
steps: 2217881  # 300 epochs of 118,287 images
codec: {signature: radial, basis: chebyshev, num_coefficients: 20, num_points: 360, center: inner}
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
