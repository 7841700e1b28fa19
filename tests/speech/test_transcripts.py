"""The forms in which transcripts are given."""

import pytest

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.speech.recordings import list_recordings
from calibwb.common.errors import InputError

FIRST = 'He said, "yes; sir'
EXPECTED = {"001.flac": FIRST, "002.flac": "NA"}
MANIFESTS = {
    "ljspeech.csv": f"001|raw, text|{FIRST}\n002|raw|NA\n",
    "table.csv": 'text,speaker,file_name\r\n"He said, ""yes; sir",7,clips/001.flac\r\nNA,7,clips/002.flac\r\n',
    "headerless.csv": '002.flac,NA\n001.flac,"He said, ""yes; sir"\n',
    "other_name_column.tsv": f"utt_id\ttext\tduration\n001\t{FIRST}\t1.5\n002\tNA\t2\n",
    "common_voice.tsv": f"client_id\tpath\tsentence\tage\nx\t001.flac\t{FIRST}\t\nx\t002.flac\tNA\t\n",
    "nemo.json": '{"audio_filepath": "clips/001.flac", "text": "He said, \\"yes; sir"}\n'
    '{"audio_filepath": "clips/002.flac", "text": "NA", "offset": 0.0}\n',
}


@pytest.fixture
def clips(tmp_path):
    (tmp_path / "clips").mkdir()
    for name in EXPECTED:
        (tmp_path / "clips" / name).touch()
    return tmp_path / "clips"


def read_transcripts(data, labels=None):
    settings = CollectConfig(labels=labels and str(labels))
    return {item.path.name: item.text for item in list_recordings(data, settings, with_transcripts=True)}


@pytest.mark.parametrize("name", MANIFESTS)
def test_manifest_as_labels_and_as_data(clips, name):
    manifest = clips.parent / name
    manifest.write_bytes(MANIFESTS[name].encode())
    assert read_transcripts(clips, manifest) == EXPECTED
    assert read_transcripts(manifest) == EXPECTED


@pytest.mark.parametrize("files", [{"19-198.trans.txt": f"001 {FIRST}\n002 NA\n"}, {"001.txt": FIRST, "002.txt": "NA"}])
def test_text_files_beside_recordings(clips, files):
    for name, content in files.items():
        (clips / name).write_text(content)
    assert read_transcripts(clips.parent) == EXPECTED
    assert read_transcripts(clips, clips.parent) == EXPECTED


def test_equal_file_names_are_matched_by_directory(tmp_path):
    for speaker in "ab":
        (tmp_path / speaker).mkdir()
        (tmp_path / speaker / "1.wav").touch()
    (tmp_path / "metadata.csv").write_text("file_name,text\nb/1.wav,second\na/1.wav,first\n")
    assert [item.text for item in list_recordings(tmp_path, CollectConfig(), True)] == ["first", "second"]


def test_row_of_another_directory_labels_no_recording(clips):
    (clips.parent / "labels.csv").write_text("path,text\nclips/001.flac,one\nother/002.flac,two\n")
    assert read_transcripts(clips, clips.parent / "labels.csv") == {"001.flac": "one", "002.flac": None}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,text\n001.flac,one\n001.flac,two\n", "several transcripts"),
        ("path,text\n003.flac,three\n", "no transcript for any recording"),
        ("path,text\n001.flac,one, two\n", "quote each text"),
        ("path,text,offset\n001.flac,one,2.5\n", "at an offset"),
        ("", "is empty"),
    ],
)
def test_invalid_manifest_is_refused(clips, content, message):
    (clips.parent / "labels.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_transcripts(clips, clips.parent / "labels.csv")
