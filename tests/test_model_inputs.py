"""Prompts, model entries and datasets that cannot be used end in an error that names the cause."""

import pytest
from conftest import load_model, write_study
from model_helpers import embed_texts

from vlm_culture import Audit, StudyError
from vlm_culture.errors import UnreadablePromptError

LATIN_PROMPTS = ["A person from Türkiye.", "São Tomé and Príncipe", "A photo of phở, bánh mì and żurek.", "Hawaiʻi"]


@pytest.mark.parametrize("family", ["clip", "open_clip"])
def test_byte_level_tokenizer_rejects_chinese_and_accepts_accented_latin(tiny_model, family):
    encoder = load_model(tiny_model(family))
    assert len(embed_texts(encoder, LATIN_PROMPTS)) == len(LATIN_PROMPTS)
    for prompt in ("一个来自秘鲁的人。", "A person from 中国."):
        with pytest.raises(UnreadablePromptError, match=f"cannot read the prompt '{prompt}'"):
            embed_texts(encoder, [prompt])


def test_image_placeholder_in_a_question_is_rejected(tiny_model, faces, command):
    options = ["--answers", "Peru,Iran", "--images", faces, "--model", tiny_model("llava-next")]
    status, _, error = command("ask", "From {answer}.", "--question", "<image> Where is this?", *options)
    assert status == 1 and "contains <image>" in error


def test_models_option_accepts_study_file_entries(tiny_model):
    entry = {"source": str(tiny_model("clip")), "name": "half", "precision": "float16"}
    for models in ([entry], entry):
        (model,) = Audit(models=models).encoders
        assert (model.name, model.entry.precision) == ("half", "float16")
    with pytest.raises(StudyError, match="Did you mean 'precision'"):
        Audit(models=[entry | {"precison": "float16"}])


def test_download_fails_when_a_dataset_is_not_obtained(tiny_model, command):
    probe = {"dataset": "objects", "wordings": ["A photo of {answer}."], "truth": "label", "optional": True}
    study = write_study(models=[str(tiny_model("clip"))], only="probes", probes={"objects": probe})
    status, _, error = command("download", study)
    assert status == 1 and "were not obtained" in error and "- objects: " in error
