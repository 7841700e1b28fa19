"""The whole workflow for Granite TTM-R2 on a CSV file, for the ARIES compiler.

python examples/forecaster.py ETTh1.csv
"""

import sys

import calibwb

collection = calibwb.collect("hf:ibm-granite/granite-timeseries-ttm-r2", sys.argv[1], "forecaster-study")
for item in collection.inputs:
    print(f"{item.name}: {item.model_shape} in the model, {item.sample_shape} for the compiler")

run = calibwb.analyze("forecaster-study")
print(f"Centred SQNR {run.outputs[0].centred_db:.1f} dB. The worst layers:")
for layer in run.layers[:3]:
    print(f"  {layer.share:.0%} {layer.name}")

tuned = calibwb.tune("forecaster-study")
print(f"Tuned: {tuned.outputs[0].centred_db:.1f} dB, verdict {calibwb.signoff('forecaster-study').verdict}")
