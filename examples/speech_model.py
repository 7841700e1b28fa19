"""Whisper's word error rate with an INT8 encoder and the FP32 decoder, on recordings with transcripts.

python examples/speech_model.py RECORDINGS_DIRECTORY [SAMPLES]
"""

import sys

import calibwb

samples = int(sys.argv[2]) if len(sys.argv) > 2 else 24
model = "hf:openai/whisper-tiny"
calibwb.collect(
    model, sys.argv[1], "speech-study", target="ort", task="transcription", samples=samples, holdout=samples
)
for metric in calibwb.analyze("speech-study").metrics:
    print(f"{metric.name}: FP32 {metric.fp32:.1%}, INT8 {metric.int8:.1%}")
