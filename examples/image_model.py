"""ResNet-50 on a directory of images, for RKNN, with the model's own preprocessor.

python examples/image_model.py IMAGES [SAMPLES]
"""

import sys

import calibwb

samples = int(sys.argv[2]) if len(sys.argv) > 2 else 64
calibwb.collect("hf:microsoft/resnet-50", sys.argv[1], "image-study", target="rknn", samples=samples, holdout=samples)
run = calibwb.analyze("image-study")
for metric in run.metrics:
    print(f"{metric.title}: {metric.fp32:.3f} in FP32, {metric.int8:.3f} in INT8")
print(run.diagnoses[0].evidence)
