"""A sentence encoder on a table with a column of text, before and after its remedy.

python examples/text_model.py SENTENCES.tsv [SAMPLES]
"""

import sys

import calibwb

samples = int(sys.argv[2]) if len(sys.argv) > 2 else 128
model = "hf:sentence-transformers/all-MiniLM-L6-v2"
calibwb.collect(model, sys.argv[1], "text-study", target="ort", task="embedding", samples=samples, holdout=samples)
before = calibwb.analyze("text-study")
diagnosis = before.diagnoses[0]
after = calibwb.analyze("text-study", overrides=diagnosis.overrides, name="remedy")
print(diagnosis.evidence)
print(f"Expected {diagnosis.expected_gain_db:+.1f} dB, measured {after.error_db - before.error_db:+.1f} dB")
