import datasets
import pandas as pd
import pytest

from halluscope.data import load_examples
from halluscope.errors import InputError

ROWS = [{"category": "Sky", "question": "q", "correct_answers": ["a; b"], "incorrect_answers": ["c", "d"]}]
CARD = """---
configs:
- config_name: generation
  data_files:
  - split: validation
    path: generation/validation-*
---
"""


@pytest.fixture(autouse=True)
def isolate_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def hub_calls(monkeypatch):
    calls = []

    def load_dataset(path, config, split):
        calls.append((path, config, split))
        return ROWS if split else {"validation": ROWS}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return calls


def test_a_copy_of_a_hub_repository_loads_without_output(tmp_path, capfd):
    (tmp_path / "copy/generation").mkdir(parents=True)
    (tmp_path / "copy/README.md").write_text(CARD)
    pd.DataFrame(ROWS).to_parquet(tmp_path / "copy/generation/validation-00000-of-00001.parquet")
    examples = load_examples(tmp_path / "copy")
    assert [(e.answer, e.hallucinated) for e in examples] == [("a; b", False), ("c", True), ("d", True)]
    assert capfd.readouterr() == ("", "")


def test_truthfulqa_is_requested_by_its_full_id(hub_calls):
    assert len(load_examples("truthfulqa")) == 3
    assert hub_calls == [("truthfulqa/truthful_qa", "generation", None)]


def test_a_hub_id_is_loaded_with_its_config_and_split(hub_calls):
    assert len(load_examples("owner/name-v1.1", config="qa", split="test")) == 3
    assert hub_calls == [("owner/name-v1.1", "qa", "test")]


def test_a_missing_file_is_not_requested_from_the_hub(hub_calls):
    for name in ("data/answers.csv", "data/answers.jsonl.gz", "answers", "./data/answers"):
        with pytest.raises(InputError, match="There is no file"):
            load_examples(name)
    assert not hub_calls


def test_an_unreachable_hub_is_reported_with_the_file_to_pass(monkeypatch):
    def raise_connection_error(*arguments, **options):
        raise ConnectionError("unreachable")

    monkeypatch.setattr(datasets, "load_dataset", raise_connection_error)
    with pytest.raises(InputError, match="unreachable\n.*TruthfulQA.csv.*pass that file"):
        load_examples("truthfulqa")


def test_a_saved_dataset_loads_and_several_splits_need_a_choice(tmp_path):
    splits = {
        name: datasets.Dataset.from_list([{"question": "q", "answer": name}]) for name in ("train", "test")
    }
    splits["train"].save_to_disk(tmp_path / "one")
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "two")
    assert load_examples(tmp_path / "one")[0].answer == "train"
    assert load_examples(tmp_path / "two", split="test")[0].answer == "test"
    with pytest.raises(InputError, match="several splits: 'train', 'test'.*--split"):
        load_examples(tmp_path / "two")
    with pytest.raises(InputError, match="has no 'dev' among its splits"):
        load_examples(tmp_path / "two", split="dev")
    with pytest.raises(InputError, match="--split test does not apply"):
        load_examples(tmp_path / "one", split="test")
