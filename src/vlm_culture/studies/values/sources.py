"""The surveys, the lexicon and the human labels: each one's URL, and its files in the data directory."""

from collections.abc import Callable
from pathlib import Path

from vlm_culture.errors import StudyError
from vlm_culture.measuring.derived_tables import ReferenceSource, find_matching_files, select_unique_file

WVS_AGGREGATES = (
    "means_by_country",
    "means_by_country_unweighted_extra",
    "means_by_country_denomination",
    "means_by_country_income_tercile",
)
_WVS_URL = "https://www.worldvaluessurvey.org/WVSDocumentationWV7.jsp"
_MFQ2_FILE = "Study_2_raw_dat.csv"
_DOCUMENT_SUFFIXES = (".pdf", ".doc", ".docx", ".md", ".html", ".r", ".do", ".sps", ".py")
_DOCUMENT_KEYWORDS = ("codebook", "dictionary", "questionnaire", "variables", "readme", "citation", "conditions")
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
_MICRODATA_SUFFIXES = (".csv", ".tsv", ".dta", ".zip", ".txt")  # by priority: an unzipped file may be edited


def _is_documentation(path: Path) -> bool:
    return path.suffix.lower() in _DOCUMENT_SUFFIXES or any(word in path.stem.lower() for word in _DOCUMENT_KEYWORDS)


def _select_readable_file(files: list[Path], suffixes: tuple[str, ...], hint: str) -> list[Path]:
    """Return the file with the earliest suffix. Reject other formats, or the recorded results would silently apply."""
    for suffix in suffixes:
        if matches := [path for path in files if path.suffix.lower() == suffix]:
            return select_unique_file(matches)
    unreadable = [path for path in files if not _is_documentation(path)]
    if unreadable:
        raise StudyError(f"{unreadable[0]} has an unsupported format. {hint}")
    return []


def _find_table(directory: Path, *patterns: str) -> list[Path]:
    return _select_readable_file(find_matching_files(directory, *patterns), _TABLE_SUFFIXES, "Save it as CSV.")


def _create_table_finder(subdirectory: str, *patterns: str) -> Callable[[Path], list[Path]]:
    return lambda data_dir: _find_table(data_dir / subdirectory, *patterns)


def _find_wvs(data_dir: Path) -> list[Path]:
    """Return the microdata file if there is one, and otherwise the aggregates, with the means by country first."""
    directory = data_dir / "wvs7"
    survey_paths = find_matching_files(
        directory, "wvs*", "*wave_7*", "f000*"
    )  # the site puts a number before each download's name
    survey_paths = [path for path in survey_paths if not _is_documentation(path)]
    standard_paths = [path for path in survey_paths if "inverted" not in path.name.lower()]
    hint = f"Get the CSV or Stata version of the standard release from {_WVS_URL}."
    if respondent_paths := _select_readable_file(standard_paths, _MICRODATA_SUFFIXES, hint):
        return respondent_paths
    if survey_paths:
        raise StudyError(f"{survey_paths[0]} is the 'inverted' release, whose scales are reversed. {hint}")
    aggregates = [path for name in WVS_AGGREGATES for path in _find_table(directory, f"{name}.*")]
    if aggregates and aggregates[0].stem.lower() != WVS_AGGREGATES[0]:
        raise StudyError(f"{aggregates[0]} needs {WVS_AGGREGATES[0]}.csv beside it.")
    return aggregates or _reject_unknown_data_files(directory, "WVS_Cross-National_Wave_7.csv")


def _find_mfq2(data_dir: Path) -> list[Path]:
    """Return the microdata file, a table of means or a zip archive of any name, in that order of priority."""
    directory = data_dir / "mfq2"
    respondent_paths = find_matching_files(directory, "study?2?raw*")
    suffixes = (*_TABLE_SUFFIXES, ".dta", ".zip")
    return (
        _select_readable_file(respondent_paths, suffixes, f"Get {_MFQ2_FILE} from https://osf.io/9dwzt.")
        or _select_readable_file(find_matching_files(directory, "country_means*"), suffixes, "Save it as CSV.")
        or select_unique_file(find_matching_files(directory, "*.zip"))
        or _reject_unknown_data_files(directory, _MFQ2_FILE)
    )


def _reject_unknown_data_files(directory: Path, expected_name: str) -> list[Path]:
    """Reject a data file that is neither documentation nor an auxiliary table, since it would be silently ignored."""
    data_paths = find_matching_files(
        directory, "*.csv", "*.dta", "*.sav", "*.rds", "*.rdata", "*.zip", "*.gz", "*.rar", "*.7z", "*.xls*"
    )
    auxiliary_paths = find_matching_files(
        directory, "items.*", "countries.*", "*_codes.*", "*_cuts.*", "*_votes.*", "*_key.*"
    )
    unknown_paths = [path for path in data_paths if path not in auxiliary_paths and not _is_documentation(path)]
    if unknown_paths:
        raise StudyError(
            f"{unknown_paths[0]} has an unrecognised name. If it is the survey, save it as {expected_name}. "
            "If not, move it out of that directory."
        )
    return []


WVS = ReferenceSource("World Values Survey Wave 7", _WVS_URL, "wvs7/WVS_Cross-National_Wave_7_csv_v6_0.csv", _find_wvs)
WVS_ITEMS = ReferenceSource(
    "the WVS questions' wording",
    f"{_WVS_URL} (as columns 'item' and 'question')",
    "wvs7/items.csv",
    _create_table_finder("wvs7", "items.*"),
)
MFQ2 = ReferenceSource("MFQ-2 Study 2", "https://osf.io/srtxn/", f"mfq2/{_MFQ2_FILE}", _find_mfq2)
LEXICON = ReferenceSource(
    "the dictionaries of Nicolas, Bai and Fiske",
    "https://osf.io/m9nb5",
    "scm/full_dictionaries.csv",
    _create_table_finder("scm", "full*"),
)
DICTIONARY = ReferenceSource(
    "the Moral Foundations Dictionary 2.0",
    "https://osf.io/ezn37/",
    "mft/mfd2.0.dic",
    lambda data_dir: select_unique_file(find_matching_files(data_dir / "mft", "mfd2.0.dic")),
)
VIGNETTES = ReferenceSource(
    "the Moral Foundations Vignettes",
    "https://doi.org/10.3758/s13428-014-0551-2 (as columns 'text' and 'foundation')",
    "mft/vignettes.csv",
    _create_table_finder("mft", "vignettes.*"),
)
ALL = (WVS, WVS_ITEMS, MFQ2, LEXICON, DICTIONARY, VIGNETTES)
