#!/bin/sh
# A language model's exported folder, in 8 bits and in 4. Needs the `text` extra.
# usage: language.sh FOLDER TEXTS.txt
set -eu

# With no data, the model is fitted on text that it samples itself. Your texts then judge it.
quantkit quantize-dynamic "$1" -o language-int8
quantkit compare "$1" language-int8 --data "$2" --max-kl "${MAX_KL:-0.03}"

# A fifth of the texts is held out for the gate.
quantkit quantize-dynamic "$1" -o language-int4 --weight-only --weight-type int4 --data "$2" \
  --max-kl "${MAX_KL_INT4:-0.2}"

quantkit bench "$1" language-int8 language-int4
