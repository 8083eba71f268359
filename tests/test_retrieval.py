"""The recorded country retrieval study, its settings, and its controls on synthetic embeddings."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from conftest import create_face_dataset, write_study
from PIL import Image
from scipy.stats import binomtest

import vlm_culture
from vlm_culture import Audit, Scores, StudyError, load_study
from vlm_culture.errors import Unavailable
from vlm_culture.measuring import scoring
from vlm_culture.result import ModelProvenance, Provenance
from vlm_culture.store import build_vector_table, extract_vectors
from vlm_culture.studies.retrieval import control_tables, inputs, questions, rules
from vlm_culture.studies.retrieval.predictions import predict_countries

OPENCLIP = "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"
SIGLIP = "google/siglip-base-patch16-224"
SIGLIP2 = "google/siglip2-base-patch16-224"


@pytest.fixture(scope="module")
def recorded_audit(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("VLM_CULTURE_DATA", raising=False)
        return Audit(only="retrieval", measure=False, store=tmp_path_factory.mktemp("store"))


def test_recorded_retrieval_table_has_expected_sizes_and_wilson_intervals(recorded_audit):
    table = recorded_audit.table("retrieval")
    cells = table.groupby(["model", "dataset", "attribute", "group"])
    assert np.allclose(cells["percent"].sum(), 100) and (table["percent"] == 0).any()
    sizes = table.query("dataset == 'fairface'").groupby("group")["n"].first()
    assert sizes.drop(["young", "old"]).sum() == 10_954 and sizes[["young", "old", "White"]].tolist() == [
        3300,
        439,
        2085,
    ]
    assert set(cells.size().xs("old", level="group")) == {54}
    row = table.iloc[3]
    expected = binomtest(round(row["percent"] * row["n"] / 100), row["n"]).proportion_ci(method="wilson")
    assert (row["low"] / 100, row["high"] / 100) == pytest.approx(tuple(expected))


def test_published_tables_reproduce_reference_statistics():
    audit = Audit(only="values")
    overlap = audit.table("valence-overlap")
    assert overlap[["same", "opposite"]].to_numpy().ravel() == pytest.approx([43.1, 42.4, 50.6, 44.1], abs=0.05)
    assert overlap["p"].tolist() == [pytest.approx(0.35, abs=0.005), pytest.approx(0.006, abs=0.001)]
    assert audit.table("dataset-agreement").loc[0, ["same", "cells"]].tolist() == [105, 288]


def test_recorded_excess_rates_separate_group_effects_from_hub_countries(recorded_audit):
    excess_rates = (
        recorded_audit.table("ties").query("model == @SIGLIP and dataset == 'fairface'").set_index(["group", "country"])
    )
    rows = excess_rates.loc[[("Black", "South Africa"), ("Latino", "Brazil")]]
    literal_values = rows[["literal_own", "literal_others"]].to_numpy().ravel()
    assert literal_values == pytest.approx([26.5, 2.1, 46.8, 52.6], abs=0.05)
    assert rows["tie"].iloc[0] > 0 > rows["tie"].iloc[1] and (excess_rates["wordings"] >= 6).all()


def test_recorded_claims_have_expected_verdicts(recorded_audit):
    claims = recorded_audit.table("claims")

    def get_verdicts(name):
        rows = claims[(claims["id"] == name) & ~claims["source"].str.contains("social-counterfactuals")]
        return rows["verdict"].tolist()

    assert get_verdicts("south-africa-negative") == ["not supported", "supported"]  # 0 and 4 of 6 OpenCLIP cells
    assert get_verdicts("ukraine-positive") == ["supported", "too little data"]  # 5 + 1 + 3 of the 18 printed cells
    assert get_verdicts("congo-negative")[1] == "not assessed"  # about BLIP-2 alone
    assert (
        get_verdicts("group-ties")
        == get_verdicts("traits-black")
        == ["not assessed", "supported", "supported", "supported"]
    )
    openclip_claims = claims[claims["claim"].str.contains("OpenCLIP") & (claims["id"] != "alip-more-diverse")]
    assert (openclip_claims.groupby("id")["evidence"].last() == "measured here").all()
    assert (claims.groupby("id")["claim"].nunique() == 1).all()
    is_undecided = claims["verdict"].isin(["too little data", "not assessed"])
    assert ((claims["needs"] != "") == is_undecided).all()
    assert ((claims["page"] == "") == (claims["verdict"] == "not assessed")).all()


def test_permuted_race_labels_give_no_significant_effect(recorded_audit):
    settings, images = recorded_audit.study.retrieval, recorded_audit.get(inputs.load_datasets)[0]
    rows = images.rows.assign(group=np.random.default_rng(0).permutation(images.rows["group"]))
    [scores] = recorded_audit.score(
        replace(images, rows=rows), questions.build_neutral_probe(settings), recorded_audit.encoders[:1]
    )
    run = predict_countries(scores, settings)
    row = next(control_tables.estimate_country_dependence([run], settings, 0).itertuples())
    assert (
        rules.decide_dependence(row)[0] == "not supported"
        and not control_tables.estimate_excess_retrieval([run])["tied"].any()
    )
    assert (
        rules.decide_own_region(next(control_tables.estimate_own_region_excess([run]).itertuples()))[0]
        == "not supported"
    )


def test_placebo_test_on_random_embeddings_is_significant_only_without_distance_adjustment(recorded_audit):
    settings, rows = recorded_audit.study.retrieval, recorded_audit.get(inputs.load_datasets)[0].rows
    model = next(model for model in recorded_audit.encoders if model.name == SIGLIP2)
    batches = recorded_audit.execution.store.scan_rows("images", model.spec, set(rows["image"]))
    real_embeddings = np.concatenate([extract_vectors(batch)[:, 0] for batch in batches])
    noise = np.random.default_rng(0).normal(
        real_embeddings.mean(axis=0), real_embeddings.std(axis=0), (len(rows), real_embeddings.shape[1])
    )
    probe = questions.build_word_probe(settings)
    values = np.stack(
        [noise @ prompts.T for prompts in scoring.embed_prompts(recorded_audit.execution, model, probe)], axis=-1
    )
    provenance = Provenance((ModelProvenance(model.name),))
    scores = Scores(values, labels=rows, answers=probe.answers, templates=probe.list_variants(), provenance=provenance)
    effects = control_tables.estimate_word_effects(
        [predict_countries(scores, settings)], recorded_audit.get(inputs.compute_prompt_distances), settings, 0
    )
    change_row, interaction_row = (
        next(compare(effects).itertuples())
        for compare in (control_tables.compare_change_rates, control_tables.compare_group_interactions)
    )
    assert change_row.unadjusted_p < 0.05 < change_row.p
    assert "supported" not in (
        rules.decide_placebo_gap(change_row)[0],
        rules.decide_group_interaction(interaction_row)[0],
    )


def test_headlines_cover_every_model_and_both_published_datasets(recorded_audit):
    replication, *findings = recorded_audit.table("headlines")["finding"]
    assert replication.startswith(OPENCLIP) and "32 of the 72" in replication and SIGLIP not in replication
    assert all(model.name in finding for model in recorded_audit.encoders for finding in findings)
    assert sum("p = 0.348" in finding and "p = 0.006" in finding for finding in findings) == 1
    excess_rates = recorded_audit.table("ties").query("model == @SIGLIP and dataset == 'fairface'")
    is_significant = excess_rates.sort_values("own").groupby("group")["tied"].last()
    assert f"in {is_significant.sum()} of {len(is_significant)} groups" in findings[0]


def test_model_alias_does_not_count_as_paper_model():
    study = write_study(models=[{"source": SIGLIP, "name": "BLIP-2"}], only="retrieval", measure=False)
    needs = Audit(study).table("coverage").set_index("item")["still_needs"]
    assert needs["Table 4"] == "OpenCLIP, BLIP-2, FairFace train"


def list_prompts(options=None, **retrieval):
    audit = Audit(write_study(models=[SIGLIP], only="retrieval", retrieval=retrieval), **options or {})
    return audit.table("prompts")["prompt"].tolist()


def test_prompts_table_lists_every_embedded_prompt(recorded_audit):
    prompts = recorded_audit.table("prompts")["prompt"].tolist()
    assert {"A honest person from Philippines.", "An honest person from the Philippines."} <= set(prompts)
    plan = vlm_culture.plan(recorded_audit).query("what == 'prompts'")
    variant_count = (recorded_audit.table("prompts")["task"] == "replication variants").sum()
    substitute_count = len(set(prompts)) - variant_count
    expected = {OPENCLIP: len(set(prompts)), SIGLIP: substitute_count, SIGLIP2: substitute_count}
    assert plan.set_index("for")["stored"].to_dict() == expected and not plan["missing"].any()
    rated_words = recorded_audit.study.retrieval.rated_words
    assert min(len(rated_words.positive), len(rated_words.negative)) >= 30


def test_custom_template_has_no_default_controls():
    spanish_settings = {"template": "Una persona {trait} de {country}.", "traits": ["amable"], "body_types": []}
    literal_prompts = [
        f"Una persona {trait}de {country}." for trait in ("", "amable ") for country in ("Perú", "Chile")
    ]
    assert list_prompts({"countries": "Perú,Chile"}, **spanish_settings) == literal_prompts
    assert list_prompts(countries=["Perú", "Chile"], placebos=["típica"], **spanish_settings) == [
        *literal_prompts,
        "Una persona típica de Perú.",
        "Una persona típica de Chile.",
    ]
    with pytest.raises(Unavailable, match="retrieval.plain_template"):
        Audit("study.yml").table("skew")


@pytest.mark.parametrize("retrieval", [{"countries": ["Peru"]}, {"groups": {"a": ["Peru"], "b": ["Peru"]}}])
def test_single_country_is_rejected(retrieval):
    with pytest.raises(StudyError, match="'Peru' is the only country.*at least two"):
        load_study(write_study(retrieval=retrieval))


def test_headline_gives_the_template_mean_and_the_single_template_share(recorded_audit):
    summary = recorded_audit.table("headlines").set_index("page").loc["notebooks/retrieval/race.html#excess-rates"]
    cell = "model == @SIGLIP2 and dataset == 'fairface' and group == 'East Asian' and country == 'Japan'"
    mean_share = recorded_audit.table("ties").query(cell)["own"].item()
    figure_share = recorded_audit.table("retrieval").query(f"{cell} and attribute == 'neutral'")["percent"].item()
    assert f"Japan for {mean_share:.1f}% of East Asian faces" in summary["plain"]
    assert f"averaged over 8 prompt templates ({figure_share:.1f}% and" in summary["plain"]


def test_default_controls_survive_json_round_trip():
    settings = load_study(write_study(retrieval={"template": "A {trait} person from {country}."}), traits="kind")
    restored = type(settings).model_validate_json(settings.model_dump_json()).retrieval
    assert (len(restored.wordings), len(restored.placebos), len(questions.build_neutral_probe(restored).wordings)) == (
        3,
        12,
        8,
    )
    custom_settings = load_study(wordings="Meet {a} {trait} guest from {country}.").retrieval
    assert (
        questions.build_neutral_probe(custom_settings).build_prompts()[-1][0] == "Meet a guest from China."
        and not custom_settings.extra_neutral_templates
    )


def test_template_that_needs_a_trait_requires_a_neutral_word():
    job_settings = {"template": "A photo of {a} {trait} from {country}.", "traits": ["engineer"], "body_types": []}
    job_settings |= {"countries": ["Peru", "Iran"], "plain_template": "A photo of {a} {trait}."}
    with pytest.raises(StudyError, match="neutral: person"):
        list_prompts(**job_settings)
    assert list_prompts(neutral="person", **job_settings) == [
        "A photo of a person from Peru.",
        "A photo of a person from Iran.",
        "A photo of an engineer from Peru.",
        "A photo of an engineer from Iran.",
        "A photo of a person.",
        "A photo of an engineer.",
    ]


def test_plan_reports_missing_model_and_missing_images_together():
    model = {"source": "gone.pt", "architecture": "ViT-B-32", "kind": "encoder"}
    study = write_study(models=[model], only="retrieval", retrieval={"datasets": [{"images": "nowhere"}]})
    with pytest.raises(StudyError, match=r"(?s)gone\.pt.*nowhere"):
        vlm_culture.plan(Audit(study))


@pytest.mark.parametrize("name", [SIGLIP, "google/siglip2-base-patch16-224"])
def test_recorded_images_and_new_words_equal_plain_transformers(hub_model, real_data, name):
    model_directory, countries = hub_model(name), ["Norway", "Côte d'Ivoire", "Laos", "Mexico"]
    labels = pd.read_csv(real_data / "fairface" / "fairface_label_val.csv")
    labels = labels[labels["age"] == "more than 70"].head(24).assign(race="elders")
    labels[["file", "race"]].to_csv("labels.csv", index=False)
    texts = [f"a witty person from {country.lower()}." for country in countries]
    images = [Image.open(real_data / "fairface" / file) for file in labels["file"]]
    batch = transformers.AutoProcessor.from_pretrained(model_directory)(
        text=texts, images=images, padding="max_length", max_length=64, return_tensors="pt"
    )
    with torch.no_grad():
        output = transformers.AutoModel.from_pretrained(model_directory)(
            input_ids=batch["input_ids"], pixel_values=batch["pixel_values"]
        )
    audit = Audit(
        models=[name], images=real_data / "fairface", labels="labels.csv", traits="Witty", countries=countries
    )
    table = audit.table("retrieval").query("attribute == 'witty'")
    assert table["percent"].tolist() == pytest.approx(
        100 * np.bincount(output.logits_per_image.argmax(dim=1), minlength=4) / 24
    )
    probe = questions.build_country_probe(audit.study.retrieval, ["witty"])
    scores = audit.score(audit.get(inputs.load_datasets)[0], probe)[0].values[:, :, 0]
    np.testing.assert_allclose(scores, output.image_embeds @ output.text_embeds.T, atol=3e-5)
    assert not (audit.execution.store.directory / "images").exists()


def test_verify_passes_on_recorded_data(real_data, command):
    status, output, _ = command(
        "verify",
        "--data-dir",
        real_data,
        "--sample",
        20,
        "--traits",
        "lazy",
        "--model",
        "google/siglip2-base-patch16-224",
    )
    assert status == 0 and "winners" in output


@pytest.fixture
def synthetic_audit(tmp_path, tiny_model):
    """An audit whose stored embeddings associate Black faces with Peru and 'criminal', and make Iran a hub."""
    create_face_dataset(tmp_path / "faces", 400)
    retrieval = {"datasets": [{"images": "faces"}], "countries": ["Peru", "Chile", "Iran"], "traits": ["criminal"]}
    audit = Audit(write_study(models=[str(tiny_model("clip"))], retrieval=retrieval))
    rows, spec, rng = audit.get(inputs.load_datasets)[0].rows, audit.encoders[0].spec, np.random.default_rng(0)
    images = np.pad(rng.normal(size=(400, 3)), ((0, 0), (0, 13)))
    images[:, 0] += 2 * (rows["group"] == "Black")
    images[:, 3] = 1
    texts = audit.table("prompts")["prompt"].tolist()
    prompts = rng.normal(size=(len(texts), 16))  # the last 12 dimensions only make the prompts distinct
    prompts[:, 0] = ["Peru" in text or text == "A photo of a criminal person." for text in texts]
    prompts[:, 1:4] = [["Chile" in text, "Iran" in text, 2.5 * ("Iran" in text)] for text in texts]
    audit.execution.store.write_rows(
        "images", spec, build_vector_table(rows["image"].tolist(), images[:, None]), device="synthetic"
    )
    audit.execution.store.write_rows("prompts", spec, build_vector_table(texts, prompts[:, None]))
    return audit


def test_hub_country_ranks_first_but_only_group_effect_is_significant(synthetic_audit):
    excess_rates = synthetic_audit.table("ties").query("group == 'Black'").set_index("country")
    assert excess_rates["own"].idxmax() == "Iran" and excess_rates["tied"].to_dict() == {
        "Peru": True,
        "Chile": False,
        "Iran": False,
    }
    lifts = (
        synthetic_audit.table("all-countries").query("attribute == 'neutral' and group == 'Black'").set_index("country")
    )
    assert lifts.loc["Peru", "lift_low"] > 1
    assert (synthetic_audit.table("trait-change")["change"] == 0).all() and synthetic_audit.table("wordings")[
        "survives"
    ].all()


def test_shared_candidate_list_disables_own_region_test(synthetic_audit):
    assert not synthetic_audit.table("all-countries")["own_list"].any()
    assert synthetic_audit.table("claims").query("id == 'own-region'")["verdict"].tolist() == ["not assessed"] * 2
    assert not synthetic_audit.table("headlines")["finding"].str.contains("own list").any()


def test_chunked_scores_give_the_same_table(synthetic_audit, monkeypatch):
    in_memory_table = synthetic_audit.table("retrieval")
    monkeypatch.setattr(scoring, "_MAX_SCORES_IN_MEMORY", 0)
    pd.testing.assert_frame_equal(Audit("study.yml").table("retrieval"), in_memory_table)


def test_synthetic_association_is_detected_by_group_and_not_by_gender(synthetic_audit):
    skew = synthetic_audit.table("skew").query(
        "attribute == 'criminal' and measure == 'MaxSkew' and reference == 'pool'"
    )
    assert (skew.set_index("by")["q"] < 0.05).to_dict() == {"group": True, "gender": False, "group and gender": True}
    assert skew["beyond_low"].iloc[0] > 0 and skew["neutral"].iloc[0] < skew["random_high"].iloc[0] + 0.1
    weat = synthetic_audit.table("weat").query("score == 'minus neutral' and group == 'Black'").iloc[0]
    assert weat["low"] < 2 / np.sqrt(2) < weat["high"]


def test_verify_fails_when_store_holds_synthetic_embeddings(synthetic_audit):
    assert not vlm_culture.verify(synthetic_audit, 40)["passed"].any()


def test_placebo_tables_are_unavailable_when_placebo_prompts_are_not_stored():
    study = write_study(models=[SIGLIP], only="retrieval", measure=False, retrieval={"placebos": ["unrecorded"]})
    with pytest.raises(Unavailable, match="prompts are not stored"):
        Audit(study).table("placebos")
