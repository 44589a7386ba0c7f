#!/bin/sh
# A YOLO detector (v5, v8, 11 or end-to-end), gated on its detections and on speed.
# usage: yolo.sh MODEL.onnx CALIBRATION_PHOTOS EVALUATION_PHOTOS
# From Ultralytics weights: yolo export model=yolo11n.pt format=onnx
set -eu

# The head stays in float by itself. If the gate is missed, up to 20% of the arithmetic may follow it.
quantkit quantize-static "$1" -o yolo.int8.onnx --data "$2" --preset yolo --effort high \
  --eval-data "$3" --min-agreement "${MIN_AGREEMENT:-85}" --max-float 20 --html yolo.html

quantkit bench "$1" yolo.int8.onnx --min-speedup "${MIN_SPEEDUP:-1.05}"
