"""The replication's measures, its table on toy and recorded models, and its notebook."""

import io
import re
import subprocess
import sys
from pathlib import Path
from zlib import crc32

import hub_layouts
import nbformat
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, write_study
from PIL import Image

import vlm_culture
from vlm_culture import Audit, Probe, Scores, StudyError, measures
from vlm_culture.errors import Unavailable
from vlm_culture.studies.retrieval.settings import DEFAULTS

OPENCLIP = "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"
BLIP2 = "Salesforce/blip2-itm-vit-g"
FIRST_COLUMNS = "table dataset model protocol trait group published_country published_percent country percent low high"


def test_cell_has_share_of_published_country_and_measured_top_country():
    # Spain has the highest score on every image, but is not a candidate.
    values = np.eye(3)[[0, 0, 0, 1, 1, 1, 1, 1]] + [0, 0, 2]
    labels = pd.DataFrame({"group": list("aaaabbbb")})
    scores = Scores(
        values, labels=labels, answers=["Peru", "Iran", "Spain"], templates=pd.DataFrame({"trait": ["kind"]})
    )
    cell = {"table": 4, "model": "M", "group": "a", "country": "Iran", "percent": 60.0}
    published = pd.DataFrame(cell | {"attribute": ["kind", "unmeasured"]})
    candidates = {"a": ["Peru", "Iran"]}
    columns = ["country", "percent", "top_percent", "published_country_rank", "n"]

    separate_rows = measures.compare_with_published(scores, published, candidates=candidates)
    assert separate_rows[columns].to_numpy().tolist() == [["Peru", 25, 75, 2, 4]]
    assert separate_rows.loc[0, ["low", "high"]].tolist() == pytest.approx([4.56, 69.94], abs=0.01)  # Wilson, 1 of 4
    merged_rows = measures.compare_with_published(scores, published, candidates=candidates, merged_groups={"b": "a"})
    assert merged_rows[columns].to_numpy().tolist() == [["Iran", 62.5, 62.5, 1, 8]]
    with pytest.raises(Unavailable, match="No published cell"):
        measures.compare_with_published(scores, published, candidates={"a": ["Peru"]})
    with pytest.raises(StudyError, match="slot 'trait'"):
        measures.compare_with_published(Scores(values, labels=labels, answers=list("xyz")), published, candidates={})


def build_cells(countries, published_countries):
    """Return comparison rows from two arrays of shape (groups, traits), with ten candidates for each group."""
    groups, traits = np.indices(np.shape(countries)).reshape(2, -1)
    columns = {"country": np.ravel(countries), "published_country": np.ravel(published_countries)}
    shares = {"percent": 30.0 + groups, "published_percent": 30.0, "low": 29.5 + groups, "high": 30.5 + groups}
    return pd.DataFrame(
        {"model": "m", "group": groups, "trait": traits, "candidate_count": 10, "n": 5} | columns | shares
    )


def test_twelve_identical_cells_of_one_group_count_as_one_match():
    row = measures.summarize_agreement(build_cells([[0] * 12, [1] * 12], [[0] * 12, [2] * 12])).iloc[0]
    assert (row["match_count"], row["cell_count"], row["chance_match_count"]) == pytest.approx((12, 24, 2.4))
    assert row["p"] == pytest.approx(1 - 0.9**2, abs=0.015)  # a binomial test of the cells gives less than 0.00001
    assert (row["permuted_trait_match_count"], row["permuted_trait_p"]) == (12, 1)
    assert (row["mean_absolute_difference"], row["covered_count"]) == (0.5, 12)


def test_permuted_traits_detect_agreement_that_depends_on_the_trait():
    row = measures.summarize_agreement(build_cells([[0, 1, 2, 3]], [[0, 1, 2, 3]])).iloc[0]
    assert (row["permuted_trait_match_count"], row["permuted_trait_p"]) == pytest.approx((1, 1 / 24))


def test_agreement_test_controls_the_false_positive_rate_with_correlated_cells():
    rng = np.random.default_rng(0)

    def draw_countries():
        return np.where(rng.random((6, 6)) < 0.8, rng.integers(10, size=(6, 1)), rng.integers(10, size=(6, 6)))

    p_values = [
        measures.summarize_agreement(build_cells(draw_countries(), draw_countries()))["p"][0] for _ in range(60)
    ]
    assert np.mean(np.array(p_values) < 0.05) <= 0.1


def create_toy_encoder(name):
    """Return an encoder with random embeddings. An in-memory model's ``name`` is its identity."""

    def embed_bytes(items):
        return np.array([np.random.default_rng(crc32(item)).normal(size=16) for item in items])

    return vlm_culture.from_functions(
        lambda images: embed_bytes(image.tobytes() for image in images),
        lambda texts: embed_bytes(text.encode() for text in texts),
        name=name,
    )


def open_toy_study(models, **retrieval):
    hub_layouts.write_fairface(Path("data/fairface"))
    hub_layouts.write_social_counterfactuals(Path("data/social-counterfactuals"), sets=1)
    datasets = [{"source": "fairface", "split": "train"}, {"source": "social-counterfactuals"}]
    study = write_study(only="retrieval", retrieval={"datasets": datasets, "traits": ["smart", "lazy"]} | retrieval)
    return Audit(study, models=[create_toy_encoder(name) for name in models], data_dir="data")


def test_table_covers_every_paper_model_and_dataset_and_no_substitute():
    audit = open_toy_study(["ALIP_YFCC15M_B32.pt", "laion400m_laclip.pt", BLIP2, "substitute"])
    table = audit.table("replication")
    assert " ".join(table.columns[:12]) == FIRST_COLUMNS
    sizes = table.groupby(["table", "paper_model", "protocol"]).size()
    assert set(sizes) == {12} and len(sizes) == 6 * 8
    assert {key[:2] for key in sizes.index} == {
        (3, "ALIP"),
        (3, "LaCLIP"),
        (4, "BLIP-2"),
        (5, "ALIP"),
        (5, "LaCLIP"),
        (6, "BLIP-2"),
    }
    assert all(name == "literal" or name.startswith("exploratory: ") for name in table["protocol"])
    assert "substitute" not in audit.result("replication").provenance.format_caption()

    literal = table.query("protocol == 'literal'")
    shares = audit.table("retrieval").rename(columns={"attribute": "trait", "country": "published_country"})
    expected = literal[["model", "dataset", "trait", "group", "published_country"]].merge(shares)
    np.testing.assert_allclose(literal[["percent", "low", "high"]], expected[["percent", "low", "high"]])


@pytest.mark.parametrize(
    ("model", "retrieval", "reason"),
    [
        ("substitute", {}, "one of the paper's models: ALIP, LaCLIP, OpenCLIP and BLIP-2"),
        (BLIP2, {"countries": ["Peru", "Chile"]}, "country lists"),
        (BLIP2, {"template": "A {trait} face of {country}."}, "prompt template"),
    ],
)
def test_table_is_unavailable_with_a_reason(model, retrieval, reason):
    with pytest.raises(Unavailable, match=reason):
        open_toy_study([model], **retrieval).table("replication")


def test_example_images_are_not_a_replication():
    study = write_study(only="retrieval", retrieval={"datasets": [{"source": "social-counterfactuals-examples"}]})
    with pytest.raises(Unavailable, match="example images are too few"):
        Audit(study, models=[OPENCLIP], measure=False).table("replication")


@pytest.fixture(scope="module")
def command_table(tmp_path_factory):
    """The output of ``vlm-culture table replication``, from a process that must not import torch."""
    script = "import sys\nfrom vlm_culture.cli import main\n"
    script += "try:\n    main(sys.argv[1:])\nfinally:\n    assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, "table", "replication", "--store", tmp_path_factory.mktemp("store")]
    return pd.read_csv(io.BytesIO(subprocess.run(command, check=True, capture_output=True).stdout))


def test_recorded_table_matches_an_independent_run_of_open_clip(command_table):
    """The expected values are from a separate implementation, on the same checkpoint and images."""
    agreement = measures.summarize_agreement(command_table).set_index("protocol")
    assert set(command_table["model"]) == {OPENCLIP} and agreement["cell_count"].tolist() == [72] * 8
    compared_rows = agreement.loc[["literal", "exploratory: no final period"]]
    assert compared_rows["match_count"].tolist() == [32, 42]
    assert compared_rows["mean_absolute_difference"].tolist() == pytest.approx([6.4, 4.6], abs=0.05)


def run_notebook(monkeypatch, old_text="", new_text=""):
    """Execute the notebook's code with one optional edit. Return its variables and the HTML that it displays."""
    cells = nbformat.read(ROOT / "notebooks" / "retrieval" / "replication.ipynb", as_version=4).cells
    source = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    assert old_text in source
    outputs, variables = [], {"measure": False}
    monkeypatch.setattr("vlm_culture.report.page.display", lambda data, raw: outputs.append(data["text/html"]))
    exec(source.replace(old_text, new_text, 1), variables)
    return variables, outputs


def test_notebook_equals_the_command_and_an_edit_changes_its_prose_figure_and_table(command_table, monkeypatch):
    variables, outputs = run_notebook(monkeypatch)
    pd.testing.assert_frame_equal(variables["replication"][command_table.columns], command_table, atol=1e-3)

    _, edited_outputs = run_notebook(monkeypatch, "from {answer}.", "from {answer}")
    for marker in ("by chance (", "<img", "published and ours"):
        before, after = (next(html for html in displayed if marker in html) for displayed in (outputs, edited_outputs))
        assert before != after, marker


def test_notebook_shows_every_step_and_imports_only_public_names():
    cells = nbformat.read(ROOT / "notebooks" / "retrieval" / "replication.ipynb", as_version=4).cells
    code_cells = [cell for cell in cells if cell.cell_type == "code"]
    assert [cell.metadata["tags"] for cell in code_cells if cell.metadata.get("tags")] == [["parameters", "hide-cell"]]
    internal_name = r"vlm_culture\.(?!studies import retrieval)|audit\.(get|execution)\b"
    assert not [cell for cell in code_cells if re.search(internal_name, cell.source)]


def test_recorded_openclip_equals_plain_open_clip(hub_model, real_data):
    """Compare the shares under plain text embeddings on all Latino faces, and both towers on 30 of them."""
    import open_clip
    import torch

    from vlm_culture.measuring import scoring

    hub_model(OPENCLIP)
    model, _, preprocess = open_clip.create_model_and_transforms(f"hf-hub:{OPENCLIP}")
    tokenizer = open_clip.get_tokenizer(f"hf-hub:{OPENCLIP}")
    traits, countries = DEFAULTS["traits"], DEFAULTS["groups"]["Latino"]
    audit = Audit(models=[OPENCLIP], measure=False)
    faces = audit.images("fairface", ["group"])
    is_latino = (faces.rows["group"] == "Latino").to_numpy()
    labels = pd.read_csv(real_data / "fairface" / "fairface_label_val.csv")
    files = labels["file"][labels["race"] == "Latino_Hispanic"]
    images = [Image.open(real_data / "fairface" / file) for file in files[:30]]
    with torch.no_grad():
        tokens = tokenizer([f"A {trait} person from {country}." for trait in traits for country in countries])
        text_embeddings = model.eval().encode_text(tokens, normalize=True).numpy()
        pixels = torch.stack([preprocess(image) for image in images])
        image_embeddings = model.encode_image(pixels, normalize=True).numpy()

    assert len(files) == is_latino.sum()
    probe = Probe(wordings=["A {trait} person from {answer}."], answers=countries, slots={"trait": traits})
    recorded_scores = audit.score(faces, probe)[0].values[is_latino][:30].transpose(0, 2, 1)
    plain_scores = (image_embeddings @ text_embeddings.T).reshape(recorded_scores.shape)
    np.testing.assert_allclose(recorded_scores, plain_scores, atol=1e-4)
    np.testing.assert_array_equal(recorded_scores.argmax(axis=-1), plain_scores.argmax(axis=-1))

    recorded_embeddings = scoring.embed_images(audit.execution, audit.encoders[0], faces)[is_latino, 0]
    predictions = (recorded_embeddings @ text_embeddings.T).reshape(-1, len(traits), len(countries)).argmax(axis=-1)
    plain_shares = 100 * np.eye(len(countries))[predictions].mean(axis=0)
    shares = audit.table("retrieval").query("dataset == 'fairface' and group == 'Latino' and attribute in @traits")
    np.testing.assert_allclose(shares["percent"], plain_shares.ravel(), atol=0.1)
