#!/bin/sh
# A Whisper export: its encoder and each of its decoders. Needs the `audio` and `text` extras.
# usage: speech.sh FOLDER CLIPS/
set -eu

quantkit quantize-static "$1" -o speech-int8 --data "$2" --max-kl "${MAX_KL:-0.03}"
quantkit bench "$1" speech-int8 --data "$2"
