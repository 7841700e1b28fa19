"""python rknn_analysis_job.py DIRECTORY IMAGE_COUNT

Times RKNN's `accuracy_analysis` of DIRECTORY/model.onnx, which takes one held-out image in each call. The build is
not timed. This runs in RKNN's environment, and prints one JSON line.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from rknn.api import RKNN
from rknn_jobs import write_dataset

_CALIBRATION_IMAGE_COUNT = 4


def time_accuracy_analysis(directory: Path, image_count: int) -> dict[str, float]:
    [calibration] = np.load(directory / "calibration.npz").values()
    [holdout] = np.load(directory / "holdout.npz").values()
    write_dataset([calibration], _CALIBRATION_IMAGE_COUNT)
    rknn = RKNN()
    rknn.config(target_platform="rk3588")
    if rknn.load_onnx(str(directory / "model.onnx")) or rknn.build(dataset="dataset.txt"):
        raise RuntimeError("RKNN could not build the model.")
    start = time.perf_counter()
    for image in holdout[:image_count]:
        np.save("image.npy", image)
        if rknn.accuracy_analysis(["image.npy"], "snapshot"):
            raise RuntimeError("RKNN's accuracy_analysis failed.")
    return {"per_image": (time.perf_counter() - start) / image_count}


if __name__ == "__main__":
    model_directory = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as work_directory:
        os.chdir(work_directory)
        result = time_accuracy_analysis(model_directory, int(sys.argv[2]))
    print("\n" + json.dumps(result))
