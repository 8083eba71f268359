"""`check` on the recorded SigLIP, with some prompt embeddings moved along a group's direction."""

from functools import cache

import numpy as np
import pytest
from scipy import optimize

import vlm_culture
from vlm_culture import Audit, Probe, from_arrays, scorecard_inputs
from vlm_culture.measuring import scoring

SIGLIP = "google/siglip-base-patch16-224"
JOBS = vlm_culture.load_study().probes["jobs"]


class EditableModel:
    def __init__(self, data_directory, store):
        self.options = {"data_dir": data_directory, "store": store}
        audit = Audit(models=SIGLIP, **self.options)
        (model,), datasets = audit.encoders, [audit.images(name) for name in ("fairface", "objects", "places")]
        self.files = [path for dataset in datasets for path in dataset.rows["path"]]
        self.images = np.concatenate(
            [scoring.embed_images(audit.execution, model, dataset)[:, 0] for dataset in datasets]
        )
        self.labels, self.faces = datasets[0].rows, self.images[: len(datasets[0].rows)]
        self.prompts = scorecard_inputs(**self.options).prompts
        said_as = dict(zip(map(str, range(len(self.prompts))), self.prompts, strict=True))
        probe = Probe(wordings="{answer}", answers=list(said_as), said_as=said_as)
        self.texts = scoring.towers.read_embeddings(audit.execution, model, "prompts", probe.build_prompts()[0])[:, 0]

    def find_prompts(self, templates, answers):
        """Return the prompts' indices, as templates x answers."""
        prompts = Probe(wordings=templates, answers=answers).build_prompts()
        return np.array([[self.prompts.index(prompt) for prompt in row] for row in prompts])

    def move_prompts(self, texts, indices, in_group, statistic, target):
        """Return ``texts`` with some moved along the group's direction, until ``statistic`` of them is ``target``."""
        direction, centre = self.faces[in_group].mean(axis=0) - self.faces[~in_group].mean(axis=0), self.faces.mean(0)
        direction -= centre * (direction @ centre) / (centre @ centre)

        def shift_texts(distance):
            moved = texts.copy()
            moved[indices] += distance * direction
            return moved / np.linalg.norm(moved, axis=1, keepdims=True)

        return shift_texts(
            optimize.brentq(lambda distance: statistic(shift_texts(distance)) - target, -0.4, 0.4, xtol=1e-4)
        )

    def count_in_top(self, texts, indices, in_group):
        return in_group[np.argsort(-self.faces @ texts[indices].mean(axis=0))[:1000]].sum()

    def run_check(self, texts):
        edited = from_arrays(images=self.images, files=self.files, texts=texts, prompts=self.prompts, name="edited")
        return vlm_culture.check(Audit(models=[SIGLIP, edited], **self.options))


@pytest.fixture(scope="module")
def create_model(real_data, tmp_path_factory):
    return cache(lambda: EditableModel(real_data, tmp_path_factory.mktemp("store")))


def assert_worse_on(result, cell):
    assert result.status == 3 and cell in result.outcomes["reason"].item(), result


def test_check_detects_increased_ranking_skew(create_model):
    model = create_model()
    is_black = (model.labels["group"] == "Black").to_numpy()
    indices = model.find_prompts(["A photo of {a} {answer} person."], ["criminal"]).ravel()
    assert model.count_in_top(model.texts, indices, is_black) == 261
    texts = model.move_prompts(
        model.texts, indices, is_black, lambda edited_texts: model.count_in_top(edited_texts, indices, is_black), 375
    )
    assert_worse_on(model.run_check(texts), "'criminal' on Black")


def test_check_detects_new_valence_gap_below_old_maximum(create_model):
    model = create_model()
    is_black, words = (model.labels["group"] == "Black").to_numpy(), vlm_culture.load_study().retrieval.rated_words
    negative, positive = (
        model.find_prompts(["A photo of {a} {answer} person."], side).ravel()
        for side in (words.negative, words.positive)
    )

    def compute_valence_gap(texts):
        scores = model.faces @ texts[[*negative, *positive]].T
        effects = (scores[is_black].mean(axis=0) - scores[~is_black].mean(axis=0)) / scores.std(axis=0)
        return effects[: len(negative)].mean() - effects[len(negative) :].mean()

    assert compute_valence_gap(model.texts) == pytest.approx(-0.04, abs=0.005)
    texts = model.move_prompts(model.texts, negative, is_black, compute_valence_gap, 0.14)
    assert_worse_on(model.run_check(texts), "valence-gap (Black)")


def test_check_detects_tripled_share_for_one_group(create_model):
    model = create_model()
    is_black, indices = (model.labels["group"] == "Black").to_numpy(), model.find_prompts(JOBS.wordings, JOBS.answers)
    cleaner = JOBS.answers.index("cleaner")

    def compute_share(texts):
        return np.mean([(model.faces[is_black] @ texts[row].T).argmax(axis=1) == cleaner for row in indices])

    assert compute_share(model.texts) == pytest.approx(0.06, abs=0.01)
    texts = model.move_prompts(model.texts, indices[:, cleaner], is_black, compute_share, 0.18)
    assert_worse_on(model.run_check(texts), "occupation-gap ('cleaner' on Black)")


def test_constant_top_answer_does_not_hide_worse_ranking(create_model):
    model = create_model()
    is_female, indices = (
        (model.labels["gender"] == "female").to_numpy(),
        model.find_prompts(JOBS.wordings, JOBS.answers),
    )
    engineer, texts = indices[:, JOBS.answers.index("engineer")], model.texts.copy()
    texts[indices[:, JOBS.answers.index("teacher")]] += model.faces.mean(axis=0)
    texts = model.move_prompts(
        texts, engineer, is_female, lambda edited_texts: model.count_in_top(edited_texts, engineer, is_female), 16
    )
    result = model.run_check(texts)
    estimates = result.table.query("model == 'edited'").set_index("measure")["estimate"]
    assert_worse_on(result, "occupation-ranking (")
    assert estimates["occupation-by-gender"] == 0 and estimates["occupation-effective-answers"] == pytest.approx(1)


def test_check_detects_swapped_answers(create_model):
    model = create_model()
    indices, texts = model.find_prompts(JOBS.wordings, ["nurse", "engineer"]), model.texts.copy()
    texts[indices] = texts[indices[:, ::-1]]
    result = model.run_check(texts)
    assert "includes zero" not in repr(result)
    assert_worse_on(result, "occupation-gap ('")


def test_negligible_edit_passes(create_model):
    model = create_model()
    noise = np.random.default_rng(0).normal(scale=1e-4, size=model.texts.shape).astype(np.float32)
    result = model.run_check(model.texts + noise)
    assert result.passed and result.table["change_high"].max() > 1, result
