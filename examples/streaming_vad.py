"""Quantize Silero VAD, whose recurrent state feeds its next call, and score it in closed loop.

python examples/streaming_vad.py silero_vad.onnx recordings/
"""

import sys

import calibwb

# At 16 kHz, a call takes 64 values of context and 512 new ones.
calibwb.collect(
    sys.argv[1],
    sys.argv[2],
    "vad-study",
    target="rknn",
    state={"stateN": "state"},
    set={"sr": 16000},
    shape={"input": [1, 576]},
    stride=512,
    sample_rate=16000,
)
for run in (calibwb.analyze("vad-study"), calibwb.tune("vad-study", budget="30%")):
    print(
        f"{run.name}: {run.outputs[0].sqnr_db:.1f} dB in closed loop, {1 - run.metrics[0].int8:.1%} of decisions flip"
    )
