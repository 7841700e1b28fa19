"""Execute compile.py, and run the model that it built in RKNN's simulator, which cannot load a .rknn file."""

import json
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import numpy as np
from rknn.api import RKNN


def execute_script(path: Path) -> dict[str, Any]:
    """Execute `path` as the main module, and return its globals, which runpy discards when a script exits."""
    namespace: dict[str, Any] = {"__name__": "__main__", "__file__": str(path)}
    sys.argv = [str(path)]
    try:
        exec(compile(path.read_bytes(), path, "exec"), namespace)
    except SystemExit as error:
        if error.code:
            raise
    return namespace


def load_inputs(path: str) -> list[np.ndarray]:
    with np.load(path) as sample:
        return list(sample.values())


def measure_layers(model: RKNN, input_path: str) -> dict[str, list[float]]:
    """Return the size, signal energy and noise energy of each tensor that `accuracy_analysis` dumps for one sample."""
    energies = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        paths = []
        for index, array in enumerate(load_inputs(input_path)):
            paths.append(str(directory / f"input{index}.npy"))
            np.save(paths[-1], array)
        dump_directory = directory / "dumps"
        model.accuracy_analysis(paths, output_dir=str(dump_directory))
        for line in (dump_directory / "map_name_to_file.txt").read_text(encoding="utf-8").splitlines():
            name, _, file_name = line.strip().rpartition(" ")
            files = [dump_directory / side / "npy" / f"{Path(file_name).stem}.npy" for side in ("golden", "simulator")]
            if all(file.is_file() for file in files):
                expected, actual = (np.load(file).astype(np.float64) for file in files)
                energies[name.strip()] = [expected.size, np.square(expected).sum(), np.square(actual - expected).sum()]
    return energies


def write_layer_energies(model: RKNN, tensor_matches: dict[str, str], job: dict[str, Any]) -> None:
    """Of the RKNN tensors that match one of model.onnx, report the largest, and of those the last rounded."""
    dumps = [measure_layers(model, input_path) for input_path, _ in job["samples"][: job["layer_sample_count"]]]
    totals = {name: np.sum([dump[name] for dump in dumps], axis=0) for name in dumps[0] if name in tensor_matches}
    ranked_names = sorted(totals, key=lambda name: (totals[name][0], totals[name][2]))
    energies = {tensor_matches[name]: totals[name][1:].tolist() for name in ranked_names}
    Path(job["layers_file"]).write_text(json.dumps(energies), encoding="utf-8")


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_bytes())
    namespace = execute_script(Path(job["compiler_directory"]) / "compile.py")
    model = next(value for value in namespace.values() if isinstance(value, RKNN))
    if status := model.init_runtime():
        raise SystemExit(f"init_runtime returned {status}.")
    for input_path, output_path in job["samples"]:
        inputs = load_inputs(input_path)
        np.savez(output_path, *model.inference(inputs, data_format=["nchw"] * len(inputs)))
    try:
        write_layer_energies(model, namespace["tensor_matches"], job)
    except Exception:
        # The outputs are valid without the layers. `compile` reports that those are missing.
        traceback.print_exc()


if __name__ == "__main__":
    main()
