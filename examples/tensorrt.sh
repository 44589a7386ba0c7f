#!/bin/sh
# Both routes to a TensorRT int8 engine. No GPU is needed until trtexec, whose two lines have not been run.
# usage: tensorrt.sh MODEL.onnx PHOTOS PRESET
set -eu

quantkit calibrate "$1" --data "$2" --preset "$3" -o model.calib

# Any TensorRT: a Q/DQ model. Then: trtexec --onnx=model.qdq.onnx --stronglyTyped --saveEngine=model.engine
quantkit quantize-static "$1" --calibration model.calib --target tensorrt --eval-data "$2" -o model.qdq.onnx
# With `pip install tensorrt-rtx`, this has TensorRT's builder make an engine, which needs no GPU either.
quantkit inspect model.qdq.onnx --target tensorrt

# TensorRT 10 and older: a table for the float model. Then: trtexec --onnx=MODEL.onnx --int8 --calib=model.cache
quantkit export-table model.calib --format trt --method entropy --trt-version 100300 -o model.cache
