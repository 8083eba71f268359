"""A survey file is parsed correctly in each distributed format, or rejected with an error."""

import zipfile
from pathlib import Path

import pandas as pd
import pytest
from survey_samples import (
    MAPPING,
    WVS_NAME,
    create_mfq2_means,
    create_mfq2_microdata,
    create_runner,
    create_wvs_microdata,
    save_csv,
)

from vlm_culture.errors import StudyError
from vlm_culture.studies.values import mfq2, sources, surveys, wvs

DATA_DIRECTORY = Path("data")


def save_stata(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_stata(path, write_index=False)
    return path


def save_zip(file, archive):
    archive.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as target:
        target.write(file, f"download/{file.name}")
        target.writestr(f"__MACOSX/download/._{file.name}", "resource fork")
        target.writestr("download/codebook.pdf", "%PDF")


def rewrite_rows(path, transform):
    header, *rows = path.read_text().splitlines()
    path.write_text("\n".join([header, *transform(rows)]) + "\n")


FORMAT_WRITERS = {
    "csv": lambda table, path: save_csv(table, path),
    "semicolons": lambda table, path: save_csv(table, path, sep=";", decimal=","),
    "stata": lambda table, path: save_stata(table, path.with_suffix(".dta")),
    "zip": lambda table, path: save_zip(save_csv(table, path.name), path.with_name(f"F00011356-{path.stem}.zip")),
    "zip of stata": lambda table, path: save_zip(save_stata(table, Path(f"{path.stem}.dta")), path.with_suffix(".zip")),
    "unzipped directory": lambda table, path: save_csv(table, path.parent / "F00011356" / path.name),
    "unnamed row numbers": lambda table, path: save_csv(table, path, index=True, index_label=False),
    "row numbers under a blank name": lambda table, path: save_csv(table, path, index=True),
    "row numbers and a blank last column": lambda table, path: save_csv(
        table.assign(remark=""), path, index=True, index_label=False
    ),
    "rows that end in a comma": lambda table, path: rewrite_rows(
        save_csv(table, path), lambda rows: [f"{row}," for row in rows]
    ),
    "other case": lambda table, path: save_csv(table.rename(columns=str.swapcase), path.with_name(path.name.upper())),
}


def compute_wvs_scores():
    item_means = wvs.read_item_means(sources.WVS.find_files(DATA_DIRECTORY), list(MAPPING.index))
    return wvs.score_wvs(item_means, MAPPING).set_index(["foundation", "context"])["score"]


def assert_worked_example(scores):
    assert scores["loyalty", "Brazil"] == pytest.approx((300 * 2 / 3 + 150) / 450)
    assert scores["loyalty", "Mosque"] - scores["loyalty", "Christian church"] == pytest.approx(1 / 3)
    assert scores["authority"][["Low income", "Middle income", "High income"]].tolist() == pytest.approx([0.5, 0, 1])


@pytest.mark.parametrize("file_format", FORMAT_WRITERS)
def test_wvs_matches_worked_example_in_each_format(file_format):
    FORMAT_WRITERS[file_format](create_wvs_microdata(), DATA_DIRECTORY / "wvs7" / f"{WVS_NAME}.csv")
    assert_worked_example(compute_wvs_scores())
    scores = create_runner(data_dir=DATA_DIRECTORY).get(surveys.tabulate_survey_scores).query("survey == 'WVS'")
    assert set(scores.query("context_type == 'nationality'")["context"]) == {"Brazil", "Egypt"}


@pytest.mark.parametrize("file_format", FORMAT_WRITERS)
def test_mfq2_matches_worked_example_in_each_format(file_format):
    FORMAT_WRITERS[file_format](create_mfq2_microdata(), DATA_DIRECTORY / "mfq2" / "Study_2_raw_dat.csv")
    scores = (
        create_runner(data_dir=DATA_DIRECTORY)
        .get(surveys.load_mfq2_scores)
        .set_index(["context", "foundation"])["score"]
    )
    assert len(scores) == 10 and scores["Peru"].tolist() == [0.25] * 5
    assert scores["Colombia"][["care", "fairness"]].tolist() == [1, 0.5]


@pytest.mark.parametrize("file_format", FORMAT_WRITERS)
def test_mfq2_means_are_parsed_in_each_format(file_format):
    FORMAT_WRITERS[file_format](create_mfq2_means(care=4.5), DATA_DIRECTORY / "mfq2" / "country_means.csv")
    scores = mfq2.score_mfq2(sources.MFQ2.find_files(DATA_DIRECTORY)[0]).set_index(["context", "foundation"])
    assert scores.loc[("Japan", "care"), ["score", "se"]].tolist() == pytest.approx([0.875, 0.2 / 200**0.5])
    assert scores.loc[("Egypt", "fairness"), ["score", "items"]].tolist() == [0.5, 12]


@pytest.mark.parametrize("blank", [" ", "", "NA"])
def test_blank_cells_are_missing_values(blank):
    microdata = create_wvs_microdata().astype(str)
    microdata.loc[microdata["Q1"] == "-1", ["Q1", "Q119", "Q288"]] = blank
    save_csv(microdata, DATA_DIRECTORY / "wvs7" / f"{WVS_NAME}.csv", quoting=1)
    assert_worked_example(compute_wvs_scores())
    microdata = create_mfq2_microdata().astype(str)
    microdata.loc[0, "care12"] = blank
    assert (
        mfq2.score_mfq2(save_csv(microdata, "Study_2_raw_dat.csv", quoting=1))
        .query("context == 'Peru'")["score"]
        .eq(0.25)
        .all()
    )


def test_the_standard_release_is_used_and_the_inverted_one_refused():
    inverted = create_wvs_microdata().assign(Q1=1).rename(columns={"Q1": "Q1P"})
    save_csv(inverted, DATA_DIRECTORY / "wvs7" / "WVS_Cross-National_Wave_7_inverted_csv_v6_0.csv")
    with pytest.raises(StudyError, match="inverted"):
        compute_wvs_scores()
    standard = save_csv(create_wvs_microdata(), DATA_DIRECTORY / "wvs7" / f"{WVS_NAME}.csv")
    assert_worked_example(compute_wvs_scores())
    save_csv(inverted, standard)
    with pytest.raises(StudyError, match="inverted"):
        compute_wvs_scores()


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("wvs7/WVS_Cross-National_Wave_7_spss_v6_0.sav", "CSV or Stata"),
        ("wvs7/download/WVS_Cross-National_Wave_7_rds_v6_0.rds", "CSV or Stata"),
        ("wvs7/WVS_Cross-National_Wave_7_stata_v6_0.dta", "Download it again"),
        ("wvs7/WVS_Cross-National_Wave_7_csv_v6_0.zip", "Download it again"),
        ("wvs7/WVS_Wave_7_Brazil_Excel_v5.xlsx", "CSV or Stata"),
        ("wvs7/survey.csv", "save it as WVS"),
        ("wvs7/means_by_country_denomination.csv", "needs means_by_country.csv"),
        ("mfq2/Study_2_raw_dat.sav", "Get Study_2_raw_dat.csv"),
        ("mfq2/country_means.rds", "Save it as CSV"),
    ],
)
def test_unreadable_file_raises_instead_of_using_recorded_scores(name, hint):
    (DATA_DIRECTORY / name).parent.mkdir(parents=True)
    (DATA_DIRECTORY / name).write_bytes(b"$FL2 not a table")
    with pytest.raises(StudyError, match=hint) as raised:
        create_runner(data_dir=DATA_DIRECTORY).get(surveys.tabulate_survey_scores)
    assert type(raised.value) is StudyError  # an Unavailable would let a build continue


def test_documentation_files_are_ignored():
    (DATA_DIRECTORY / "wvs7").mkdir(parents=True)
    for name in ("F00011055-WVS7_Codebook_Variables_report.xlsx", "WVS-7_Master.pdf", "items.csv", "README.txt"):
        (DATA_DIRECTORY / "wvs7" / name).touch()
    assert sources.WVS.find_files(DATA_DIRECTORY) == []


def test_a_zip_of_another_format_and_two_versions_are_refused():
    Path("wave7.sav").write_text("SPSS")
    save_zip(Path("wave7.sav"), DATA_DIRECTORY / "wvs7" / "WVS_spss.zip")
    with pytest.raises(StudyError, match="no CSV or Stata"):
        compute_wvs_scores()
    save_csv(create_wvs_microdata(), DATA_DIRECTORY / "wvs7" / f"{WVS_NAME}.csv")
    save_csv(create_wvs_microdata().head(400), DATA_DIRECTORY / "wvs7" / "WVS_Cross-National_Wave_7_csv_v5_0.csv")
    with pytest.raises(StudyError, match="Keep only one"):
        compute_wvs_scores()


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda rows: [*rows, "2018,BRA,1,3"], "row 731: it has 4 cells"),
        (lambda rows: [*rows, "2018,BRA,1,3,2,1,5,0"], "row 731: it has 8 cells"),
        (lambda rows: [*rows, "2018,BRA,1,99,2,1.0,0"], r"row 731 \('99'\): 'Q1' must lie between 1 and 4"),
        (lambda rows: [*rows, "2018,BRA,1,agree,2,1.0,0"], "'Q1' is not a number"),
        (lambda rows: [*rows, "2018,BRA,1,3,2,,0"], "'W_WEIGHT' needs a number"),
        (lambda rows: [*rows, "2018,76,1,3,2,1.0,0"], "three letters"),
        (lambda rows: rows[:5], "no country with 30 answers"),
    ],
)
def test_invalid_wvs_row_is_reported(transform, message):
    rewrite_rows(save_csv(create_wvs_microdata(), DATA_DIRECTORY / "wvs7" / f"{WVS_NAME}.csv"), transform)
    with pytest.raises(StudyError, match=message):
        compute_wvs_scores()


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda means: means.replace("loyalty", "loyality"), "Did you mean 'loyalty'"),
        (lambda means: means.assign(mean=30), "between 1 and 5"),
        (lambda means: means.assign(n="1,205"), "no separator"),
        (lambda means: pd.concat([means, means.head(1)]), "same country and foundation"),
        (lambda means: means.query("foundation != 'equality'"), "both equality and proportionality"),
    ],
)
def test_invalid_mfq2_means_are_reported(transform, message):
    with pytest.raises(StudyError, match=message):
        mfq2.score_mfq2(save_csv(transform(create_mfq2_means()), "country_means.csv"))
