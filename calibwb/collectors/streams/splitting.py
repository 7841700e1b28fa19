"""Divide streams into disjoint parts for fitting, validation and holdout, and cut those into stretches."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from calibwb.collectors.streams.frames import Stretch

# A cut moves to the end of a stream if that is within this fraction of all frames.
_MAX_CUT_SHIFT = 0.05


def split_stretches(stretches: Sequence[Stretch], shares: Sequence[float], gap: int) -> list[list[Stretch]]:
    """Return consecutive parts of `stretches` in the ratio `shares`. `gap` frames are dropped at a cut in a stream."""
    ends = np.cumsum([len(stretch.frames) for stretch in stretches])
    cuts = [0]
    for fraction in np.cumsum(shares) / sum(shares):
        cut = round(fraction * ends[-1])
        nearest_end = int(ends[np.abs(ends - cut).argmin()])
        cuts.append(nearest_end if abs(nearest_end - cut) <= _MAX_CUT_SHIFT * ends[-1] else cut)
    parts = []
    for part_start, part_end in pairwise(cuts):
        part = []
        for stretch, end in zip(stretches, ends.tolist(), strict=True):
            start = end - len(stretch.frames)
            first = part_start - start + gap if part_start > start else 0
            if frames := stretch.frames[first : max(part_end - start, 0)]:
                part.append(Stretch(stretch.stream, frames))
        parts.append(part)
    return parts


def draw_stretches(
    part: Sequence[Stretch], max_frames: int, min_count: int, gap: int, rng: np.random.Generator
) -> list[Stretch]:
    """Return up to `max_frames` frames of `part`, in about `min_count` stretches, or more if its streams are short."""
    frame_count = min(max_frames, sum(len(stretch.frames) for stretch in part))
    if not frame_count:
        return []
    max_length = math.ceil(frame_count / min_count)
    candidates = []
    for stretch in part:
        piece_count = math.ceil(len(stretch.frames) / (max_length + gap))
        bounds = np.linspace(0, len(stretch.frames) + gap, piece_count + 1).round().astype(int).tolist()
        pieces = (stretch.frames[start : max(end - gap, start)] for start, end in pairwise(bounds))
        candidates += [Stretch(stretch.stream, frames) for frames in pieces if frames]
    selected = {}
    for index in rng.permutation(len(candidates)).tolist():
        if frame_count:
            selected[index] = Stretch(candidates[index].stream, candidates[index].frames[:frame_count])
            frame_count -= len(selected[index].frames)
    return [selected[index] for index in sorted(selected)]
