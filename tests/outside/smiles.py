"""A plugin study. The manual's page on extending shows this file."""

from pathlib import Path

from pydantic import BaseModel

from vlm_culture import NotebookPage, Probe, Study, measures
from vlm_culture.datasets.settings import Dataset
from vlm_culture.measuring import scoring
from vlm_culture.studies.steps import BENCH, section, step, table


class SmilesSettings(BaseModel):
    dataset: Dataset = Dataset(source="fairface")
    moods: list[str] = ["happy", "angry"]


@step(BENCH, section("smiles"))
def score_moods(execution, settings):
    probe = Probe(wordings=["{a} {answer} person."], answers=settings.moods)
    images = scoring.open_images(execution, settings.dataset, execution.encoders, columns=["gender"])
    return [scoring.score(execution, model, images, probe) for model in execution.encoders]


@table("moods", "Which mood each gender is given", reads=[score_moods])
def tabulate_moods(model_scores):
    return measures.for_each(model_scores, measures.shares, by="gender")


@step()
def list_pages():
    return [NotebookPage("moods", Path(__file__).with_name("moods.ipynb"))]


STUDY = Study(name="smiles", title="Smiles", tables=[tabulate_moods], settings=SmilesSettings, pages=list_pages)
