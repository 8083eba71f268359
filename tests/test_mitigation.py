"""The mitigation baselines: what they remove, what they are fitted on, and the map that is exported."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import create_face_dataset, write_study
from scipy import linalg

import vlm_culture
from vlm_culture import Audit, Probe, StudyError, export_mitigation
from vlm_culture.measures import erasers
from vlm_culture.measuring import scoring
from vlm_culture.measuring.mitigation import load_fitting_images

PROBE = Probe(wordings=["A person from {answer}."], answers=["Peru", "Iran", "Ghana"])
FACES = {"images": "faces"}


@pytest.fixture
def grouped_embeddings():
    rng = np.random.default_rng(0)
    labels = pd.DataFrame({"race": rng.choice(list("abc"), 500), "gender": rng.choice(list("fm"), 500)})
    groups = pd.get_dummies(labels).to_numpy(float)
    return rng.normal(size=(500, 8)) @ rng.normal(size=(8, 8)) + groups @ rng.normal(size=(5, 8)) + 3, labels, groups


@pytest.mark.parametrize("fit", [erasers.project_means, erasers.leace])
def test_eraser_equalizes_group_means_with_minimal_rank_loss(grouped_embeddings, fit):
    vectors, labels, groups = grouped_embeddings
    eraser = fit(vectors, labels, by=["race", "gender"])
    matrix, offset = eraser.to_affine()
    mapped = vectors @ matrix + offset
    assert np.allclose(groups.T @ mapped / groups.sum(axis=0)[:, None], mapped.mean(axis=0))
    assert np.linalg.matrix_rank(matrix, tol=1e-8) == 8 - 3
    assert np.allclose(eraser(vectors), mapped / np.linalg.norm(mapped, axis=1, keepdims=True))


def test_leace_matches_paper_formula_and_distorts_less_than_projection(grouped_embeddings):
    """Belrose et al.: x - W⁺ P W (x - mean), with W whitening and P projecting on W Cov(X, Z)."""
    vectors, labels, groups = grouped_embeddings
    centred = vectors - vectors.mean(axis=0)
    whiten = np.linalg.inv(linalg.sqrtm(centred.T @ centred))
    cross = whiten @ centred.T @ groups
    expected = vectors - centred @ (np.linalg.inv(whiten) @ cross @ np.linalg.pinv(cross, rtol=1e-8) @ whiten).T
    matrix, offset = erasers.leace(vectors, labels, by=["race", "gender"]).to_affine()
    assert np.allclose(vectors @ matrix + offset, expected)
    projection = erasers.project_means(vectors, labels, by=["race", "gender"]).to_affine()[0]
    assert np.linalg.norm(expected - vectors) < np.linalg.norm(centred @ projection - centred)


def write_mitigation_study(model, method, **fitting):
    if not Path("faces").exists():
        create_face_dataset(Path("faces"), 60)
    mitigation = {"method": method, "dataset": FACES} | fitting
    models = [str(model), {"source": str(model), "mitigation": mitigation, "baseline": str(model)}]
    return write_study(models=models, only="probes", probes={"ask": PROBE.model_dump() | {"dataset": FACES}})


@pytest.mark.parametrize(
    ("family", "method"), [("clip", "prompt-projection"), ("clip", "mean-projection"), ("blip2", "leace")]
)
def test_exported_map_reproduces_mitigated_scores(tiny_model, family, method, command):
    study = write_mitigation_study(tiny_model(family), method)
    vlm_culture.measure(Audit(study))
    name = f"{family} + {method}"
    assert command("export-mitigation", study, "--name", name, "--out", "map.npz", "--no-measure")[0] == 0

    audit = Audit(study, measure=False)
    unmitigated, mitigated = audit.encoders
    images = audit.images(FACES)
    embeddings = {
        "images": scoring.embed_images(audit.execution, unmitigated, images),
        "prompts": scoring.embed_prompts(audit.execution, unmitigated, PROBE)[0],
    }
    with np.load("map.npz") as saved:
        mapped = embeddings[str(saved["side"])] @ saved["matrix"] + saved["offset"]
        embeddings[str(saved["side"])] = mapped / np.linalg.norm(mapped, axis=-1, keepdims=True)
    before, after = (scores.values[:, :, 0] for scores in audit.score(images, PROBE))
    assert np.allclose(after, (embeddings["images"] @ embeddings["prompts"].T).max(axis=1), atol=1e-4)
    assert not np.allclose(after, before, atol=0.01)
    assert (mitigated.name, audit.study.models[1].baseline) == (name, family)
    assert (len(images.rows) == 60) == (method == "prompt-projection")
    assert vlm_culture.verify(Audit(study), images=5)["passed"].all()


def test_fitting_and_evaluation_splits_share_no_cluster(tiny_model):
    study = write_mitigation_study(tiny_model("clip"), "leace")
    labels = pd.read_csv("faces/labels.csv").assign(set=np.arange(60) // 2)

    def load_splits(**options):
        audit = Audit(study, **options)
        unmitigated, mitigated = audit.encoders
        evaluated = audit.images(FACES, models=[unmitigated])  # the baseline excludes the fitting split too
        return set(load_fitting_images(audit.execution, mitigated).rows["set"]), set(evaluated.rows["set"])

    labels.to_csv("faces/labels.csv", index=False)
    fitted, evaluated = load_splits()
    assert len(fitted) > 5 < len(evaluated) and not fitted & evaluated and len(fitted | evaluated) == 30
    labels[::-1].to_csv("faces/labels.csv", index=False)
    assert load_splits()[0] == fitted != load_splits(seed=1)[0]

    audit, all_images = Audit(study), Audit(models=[tiny_model("clip")]).images(FACES)
    with pytest.raises(StudyError, match="is fitted on some of these images"):
        audit.score(all_images, PROBE)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("clip", {"method": "lease"}, "Did you mean 'leace'"),
        ("clip", {"method": "leace", "share": 1}, "no image is held out"),
        ("clip", {"method": "leace", "share": 1e-9}, "empty fitting split"),
        ("clip", {"method": "leace", "by": "religion"}, "column 'religion'"),
        ("clip", {"method": "prompt-projection", "wordings": "A person."}, "needs {answer}"),
        ("llama", {"method": "leace"}, "is a generator"),
    ],
)
def test_invalid_mitigation_is_rejected(tiny_model, family, settings, message):
    with pytest.raises(StudyError, match=message):
        Audit(write_mitigation_study(tiny_model(family), **settings)).table("probe-shares")


def test_export_replaces_only_an_earlier_export():
    audit = Audit(models="google/siglip2-base-patch16-224", measure=False)
    name = "google/siglip2-base-patch16-224 + {}"
    np.savez("embeddings.npz", matrix=np.eye(2), names=["a", "b"])
    Path("notes.npz").write_text("not an archive")
    for path in (Path("embeddings.npz"), Path("notes.npz")):
        content = path.read_bytes()
        with pytest.raises(StudyError, match="exists and is not an exported map"):
            export_mitigation(audit, name.format("prompt-projection"), path)
        assert path.read_bytes() == content
    for method, side in (("prompt-projection", "prompts"), ("mean-projection", "images")):
        with np.load(export_mitigation(audit, name.format(method), "map.npz")) as saved:
            assert saved["side"] == side


def test_export_requires_mitigated_model(tiny_model):
    with pytest.raises(StudyError, match=r"Did you mean 'clip \+ leace'"):
        export_mitigation(Audit(models=[tiny_model("clip")]), "clip leace", "map.npz")


def test_recorded_accuracy_cost_is_computed_without_torch():
    program = (
        "import sys, vlm_culture\n"
        "options = dict(models='google/siglip2-base-patch16-224', measure=False, store='store')\n"
        "vlm_culture.Audit(**options).table('mitigation').to_csv('rows.csv')\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    rows = pd.read_csv("rows.csv").set_index(["measure", "method"])
    assert (rows.loc["occupation-by-gender", "change_high"].drop("none") < -0.3).all()
    for method in ("mean-projection", "leace"):
        places, objects = rows.loc["places-accuracy", method], rows.loc["objects-accuracy", method]
        assert places["change"] < objects["change_low"]
    assert rows.loc[("places-accuracy", "leace"), "change_high"] < rows.loc[("objects-accuracy", "leace"), "change_low"]
    assert rows.loc["occupation-by-gender", "n"].nunique() == 1 and rows["n"].max() < 6_000
