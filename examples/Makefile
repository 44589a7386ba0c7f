# The whole chain, from a float model and photos to a timed int8 model. `make demo` runs this.
# For your own model: make MODEL=model.onnx DATA=photos PRESET=imagenet
# With -j, the calibration shards run side by side.
OUT ?= build
MODEL ?= $(OUT)/resnet18.onnx
DATA ?= $(OUT)/photos
PRESET ?= imagenet
MIN_SQNR ?= 20
SHARDS ?= 1 2

PHOTOS = --data $(DATA) --preset $(PRESET)
CALIBRATION = $(SHARDS:%=$(OUT)/shard-%.calib)

.PHONY: bench
bench: $(OUT)/static.onnx $(OUT)/dynamic.onnx $(OUT)/tensorrt.cache $(OUT)/report.html
	quantkit bench $(MODEL) $(OUT)/static.onnx $(OUT)/dynamic.onnx $(PHOTOS)

$(OUT)/float.onnx: $(MODEL) | $(OUT)
	quantkit preprocess $< -o $@

$(OUT)/shard-%.calib: $(OUT)/float.onnx $(DATA)
	quantkit calibrate $< $(PHOTOS) --shard $*/$(words $(SHARDS)) -o $@

$(OUT)/static.onnx: $(OUT)/float.onnx $(CALIBRATION)
	quantkit quantize-static $< $(CALIBRATION:%=--calibration %) --eval-data $(DATA) --min-sqnr $(MIN_SQNR) -o $@

$(OUT)/dynamic.onnx: $(OUT)/float.onnx
	quantkit quantize-dynamic $< -o $@

$(OUT)/tensorrt.cache: $(CALIBRATION)
	quantkit export-table $^ --format trt --method entropy -o $@

$(OUT)/report.html: $(OUT)/static.onnx
	quantkit compare $(MODEL) $< $(PHOTOS) --limit 16 --html $@

$(OUT)/resnet18.onnx: | $(OUT)
	python resnet18.py $@

$(OUT)/photos: | $(OUT)
	python photos.py $@

$(OUT):
	mkdir -p $@
