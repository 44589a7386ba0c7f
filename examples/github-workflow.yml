# Calibrates on two runners, then gates on accuracy and speed. Copy it to .github/workflows/, and set the
# repository variable QUANTKIT to quantkit's git URL, as in git+https://HOST/PATH/quantkit.git@COMMIT.
# It expects model.onnx, and photos in data/calibration and data/evaluation.
name: quantize
on: [push, pull_request]

env:
  MIN_AGREEMENT: 90
  MIN_SPEEDUP: 1.2

jobs:
  calibrate:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        shard: [1, 2]
    env:
      SHARD: ${{ matrix.shard }}
    steps:
      - uses: actions/checkout@v4
        with: { lfs: true }
      - run: pipx install "${{ vars.QUANTKIT }}"
      - run: mkdir -p shards
      - run: quantkit calibrate model.onnx --data data/calibration --preset imagenet --shard "$SHARD/2" -o "shards/$SHARD.calib"
      - uses: actions/upload-artifact@v4
        with: { name: "shard-${{ matrix.shard }}", path: shards }

  quantize:
    needs: calibrate
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with: { lfs: true }
      - uses: actions/download-artifact@v4
        with: { pattern: "shard-*", path: shards }
      - run: pipx install "${{ vars.QUANTKIT }}"
      - run: quantkit quantize-static model.onnx --calibration shards -o int8.onnx
      - run: quantkit compare model.onnx int8.onnx --data data/evaluation --preset imagenet --min-agreement "$MIN_AGREEMENT" --html report.html --markdown >> "$GITHUB_STEP_SUMMARY"
      - run: quantkit bench model.onnx int8.onnx --min-speedup "$MIN_SPEEDUP" --markdown >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with: { name: model, path: int8.onnx }
      - uses: actions/upload-artifact@v4
        if: always()
        with: { name: report, path: report.html }
