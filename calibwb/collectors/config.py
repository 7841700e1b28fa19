"""The settings of `collect`, whose names are the same in TOML, in Python and on the command line."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from calibwb.common.record import FrozenModel
from calibwb.metrics.tasks import TaskKind

MAX_SAMPLES = 1_000_000
DEFAULT_SAMPLES = 256


def _parse_list(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.strip("[]() ").split(",")]
    return [value] if isinstance(value, int | float) else value


CommaList = BeforeValidator(_parse_list)
Sizes = Annotated[list[Annotated[int, Field(ge=0)]], CommaList]
Resize = Literal["stretch", "crop", "letterbox", "letterbox-corner"]


class CollectConfig(FrozenModel):
    """Validated settings. Each field is a parameter of `calibwb.collect`, whose docstring defines it."""

    target: str = "aries"
    chip: str | None = None
    layout: str = "auto"
    host_split: Literal["auto", "off"] = "auto"
    shape: dict[str, Sizes] = {}
    set: dict[str, bool | int | float | str] = {}
    state: dict[str, str] = {}
    task: TaskKind | None = None
    decoder: str | None = None
    score_threshold: float | None = Field(default=None, ge=0, lt=1)
    nms_iou: float | None = Field(default=None, gt=0, le=1)

    samples: int | None = Field(default=None, ge=1, le=MAX_SAMPLES)
    holdout: int | None = Field(default=None, ge=0, le=MAX_SAMPLES)
    seed: int = Field(default=0, ge=0)
    sampling: Literal["random", "stratified", "coverage"] = "random"
    labels: str | None = None
    classes: Annotated[list[str], CommaList] = []
    transform: str | None = None
    split: str | None = None
    from_target: str | None = None

    rows: Literal["auto", "series", "table"] = "auto"
    series_in: Literal["auto", "columns", "rows"] = "auto"
    sheet: str | None = None
    columns: Annotated[list[str], CommaList] = []
    time_column: str | None = None
    id_column: str | None = None
    stride: int = Field(default=1, ge=1)
    horizon: int | None = Field(default=None, ge=1)
    time_axis: int | None = None
    horizon_axis: int | None = None
    normalize: Literal["auto", "window", "none"] = "auto"

    preset: str | None = None
    resize: Resize | None = None
    mean: Annotated[list[float], CommaList] | None = None
    std: Annotated[list[Annotated[float, Field(gt=0)]], CommaList] | None = None
    color: Literal["rgb", "bgr"] | None = None
    preprocessor: str | None = None
    tokenizer: str | None = None
    sample_rate: int | None = Field(default=None, ge=1, le=1_000_000)

    @property
    def labels_file(self) -> Path | None:
        """`labels` names a column or key, unless there is such a file or directory."""
        return Path(self.labels) if self.labels and Path(self.labels).exists() else None
