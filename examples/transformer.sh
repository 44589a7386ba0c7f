#!/bin/sh
# A text encoder, in three forms. Needs the `text` extra.
# usage: transformer.sh MODEL.onnx TOKENIZER.json SENTENCES.txt
set -eu

# The most accurate. A fifth of the sentences is held out for the gate.
quantkit quantize-static "$1" -o static.onnx --tokenizer "$2" --data "$3" --min-sqnr "${MIN_SQNR:-20}"

# With no data.
quantkit quantize-dynamic "$1" -o dynamic.onnx

# The smallest matrices: 4 bits, rounded with the data's help.
quantkit quantize-dynamic "$1" -o int4.onnx --weight-only --weight-type int4 --tokenizer "$2" --data "$3"

quantkit bench "$1" static.onnx dynamic.onnx --tokenizer "$2" --data "$3" --min-speedup "${MIN_SPEEDUP:-1.2}"
