"""A YOLOX detector on a data set in YOLO format, scored by mAP.

python examples/detection.py YOLOX.onnx IMAGES LABELS [SAMPLES]
"""

import sys

import calibwb

model, images, labels = sys.argv[1:4]
samples = int(sys.argv[4]) if len(sys.argv) > 4 else None
calibwb.collect(
    model,
    images,
    "detection-study",
    target="ort",
    task="detection",
    decoder="yolox",
    preset="yolox",
    labels=labels,
    samples=samples,
    holdout=samples,
)
for metric in calibwb.analyze("detection-study").metrics:
    print(f"{metric.title}: {metric.fp32:.3f} in FP32, {metric.int8:.3f} in INT8")
print("verdict", calibwb.signoff("detection-study").verdict)
