"""List the audio files of a directory, a manifest or a file list, with their transcripts."""

from dataclasses import dataclass
from pathlib import Path

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.preprocessing import audio
from calibwb.collectors.sources import file_lists
from calibwb.collectors.speech import transcripts
from calibwb.common.errors import InputError


@dataclass(frozen=True)
class Recording:
    path: Path
    text: str | None = None


def list_recordings(path: Path, settings: CollectConfig, with_transcripts: bool) -> list[Recording]:
    """Return the recordings in `path`. `settings.labels` names a file, a directory or a manifest's column."""
    labels_path = settings.labels_file
    text_column = settings.labels if with_transcripts and not labels_path else None
    suffix = path.suffix.lower()
    if path.is_file() and suffix in transcripts.MANIFEST_SUFFIXES:
        recordings = _read_manifest_recordings(path, text_column)
    elif text_column:
        raise InputError(f"`labels={text_column!r}` does not exist. Give a file or a directory of transcripts.")
    elif path.is_file() and suffix in file_lists.LIST_SUFFIXES:
        recordings = [Recording(entry.first_file, entry.label or None) for entry in file_lists.read_file_list(path)]
    else:
        recordings = list(map(Recording, _find_audio_files(path)))
    if not recordings:
        raise InputError(f"{path} has no audio. Give {', '.join(audio.SUFFIXES)} files, or a manifest of them.")
    files = [recording.path for recording in recordings]
    if not with_transcripts:
        return list(map(Recording, files))
    if not labels_path and any(recording.text is not None for recording in recordings):
        return recordings
    texts = transcripts.find_transcripts(files, path, labels_path)
    if labels_path and all(text is None for text in texts):
        raise InputError(
            f"{labels_path} has no transcript for any recording, such as {files[0].name}. Give rows of a file name "
            "and its text (with a header, in columns such as 'path' and 'text'), or one .txt file for each recording."
        )
    return list(map(Recording, files, texts))


def _find_audio_files(path: Path) -> list[Path]:
    files = file_lists.find_files(path) if path.is_dir() else [path]
    return [file for file in files if file.suffix.lower() in audio.SUFFIXES]


def _read_manifest_recordings(path: Path, text_column: str | None) -> list[Recording]:
    """A name is a path from the manifest's directory, or else the name or stem of one file below that directory."""
    rows = transcripts.read_manifest(path, text_column)
    files = {row.name: path.parent / row.name for row in rows}
    if unresolved_names := {name for name, file in files.items() if not file.is_file()}:
        matches: dict[str, list[Path]] = {}
        for file in _find_audio_files(path.parent):
            for name in unresolved_names & {file.name, file.stem}:
                matches.setdefault(name, []).append(file)
        for name, candidates in matches.items():
            if len(candidates) > 1:
                raise InputError(
                    f"In {path}, '{name}' fits {candidates[0]} and {candidates[1]}. Give its relative path."
                )
            files[name] = candidates[0]
    return [Recording(files[row.name], row.text) for row in rows]
