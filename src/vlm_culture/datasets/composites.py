"""Plans substitute counterfactual sets, in which one person is composited onto photographs of each context.

A composite's key is a hash of its inputs, so planning needs no segmentation.
"""

from pathlib import Path
from typing import Any

import pandas as pd

from vlm_culture.datasets.imagefolder import read_labelled_images
from vlm_culture.datasets.images import COMPOSITE_VERSION, read_image_bytes
from vlm_culture.datasets.labels import standardize_labels
from vlm_culture.store import compute_hash

_SCENE_INPUTS = ("pairs/labels.csv", "contexts/manifest.csv", "places/manifest.csv")
_FACES_PER_GROUP = 2
_MAX_PHOTOGRAPHS_PER_COUNTRY = 10
# The scenes of PAIRS whose people hold no objects, and can therefore be segmented.
_SEGMENTABLE_SCENES = [
    "status-professional",
    "status-white_shirt",
    "occupations-apron",
    "occupations-black_apron",
    "status-casual",
    "occupations-overalls",
    "status-brick_wall",
]


def has_scene_inputs(data_directory: Path) -> bool:
    return all((data_directory / path).exists() for path in _SCENE_INPUTS)


def plan_sets(data_directory: Path, faces: pd.DataFrame | None) -> pd.DataFrame:
    """Return one set per person and context type. A context's photographs are assigned to people round-robin.

    ``faces`` are SocialCounterfactuals rows, which supply the groups that ``people/`` lacks.
    """
    people = read_labelled_images(data_directory / "people", data_directory / "people" / "manifest.csv", [])
    if faces is not None:
        # The other body types are shown with objects that segmentation cannot remove.
        faces = faces[faces["body"].isin(["young", "skinny"]) & ~faces["group"].isin(["", *people["group"]])]
        people = pd.concat([people, faces.groupby("group").head(_FACES_PER_GROUP)])
    photographs = _read_photographs(data_directory / "contexts")
    rows = [
        _build_row(person, index, backgrounds.iloc[index % len(backgrounds)])
        for _, backgrounds in photographs.groupby(["context_type", "context"], sort=False)
        for index, person in enumerate(people.itertuples())
    ]
    return standardize_labels(pd.DataFrame(rows))


def plan_scenes(data_directory: Path) -> pd.DataFrame:
    """Return sets with people from ``pairs/``, and backgrounds from ``contexts/`` and ``places/``.

    The people form pairs that differ only in race. For religion and income, both members of a pair get the same
    photograph. Each photograph of a country gets one person, and the n-th gets the same person in every country.
    """
    pairs_directory = data_directory / "pairs"
    pairs = read_labelled_images(pairs_directory, pairs_directory / "labels.csv", ["set", "group", "gender"])
    pairs = pairs[pairs["set"].isin(_SEGMENTABLE_SCENES)]
    pairs = pairs.assign(scene=pairs["set"].map(_SEGMENTABLE_SCENES.index)).sort_values(["scene", "gender", "group"])
    people = list(pairs.itertuples())
    photographs = pd.concat([_read_photographs(data_directory / name) for name in ("contexts", "places")])
    photographs = photographs.drop_duplicates(["context_type", "image"]).sort_values("image")
    rows = []
    for (context_type, _), backgrounds in photographs.groupby(["context_type", "context"]):
        for pair_index in range(len(people) // 2):
            if context_type != "nationality":
                person_indices = [2 * pair_index, 2 * pair_index + 1]
            elif pair_index < min(len(backgrounds), _MAX_PHOTOGRAPHS_PER_COUNTRY):
                person_indices = [2 * pair_index + (pair_index + pair_index // 2) % 2]  # crosses race with gender
            else:
                break
            background = backgrounds.iloc[pair_index % len(backgrounds)]
            rows += [_build_row(people[index], index, background) for index in person_indices]
    return standardize_labels(pd.DataFrame(rows))


def plan_backgrounds(data_directory: Path) -> pd.DataFrame:
    """Return one row for each photograph of ``plan_scenes``, with the same crop and no person."""
    scenes = plan_scenes(data_directory).drop_duplicates(["context_type", "context", "photograph"])
    rows = scenes[["context_type", "context", "photograph"]].assign(path=scenes["background_path"])
    keys = [
        compute_hash([compute_hash(read_image_bytes(Path(path))), context_type, COMPOSITE_VERSION])
        for path, context_type in zip(rows["path"], rows["context_type"], strict=True)
    ]
    return standardize_labels(rows.assign(image=keys))


def _read_photographs(directory: Path) -> pd.DataFrame:
    return read_labelled_images(directory, directory / "manifest.csv", ["context_type", "context"])


def _build_row(person: Any, person_index: int, photograph: pd.Series) -> dict[str, Any]:
    person_name = f"person-{person_index + 1:02d}"
    return {
        "image": compute_hash([person.image, photograph["image"], COMPOSITE_VERSION]),
        "group": person.group,
        "gender": person.gender,
        "set": person_name,
        "person": person_name,
        "context_type": photograph["context_type"],
        "context": photograph["context"],
        "photograph": photograph["image"][:8],
        "path": person.path,
        "background_path": photograph["path"],
    }
