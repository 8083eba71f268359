"""``vlm-culture size``: the sample size that an effect needs, and the estimated run time on this machine."""

from typing import NamedTuple

import pandas as pd

from vlm_culture.errors import StudyError
from vlm_culture.measures.power import (
    compute_correlation_sample_size,
    compute_crossed_sample_sizes,
    compute_gap_sample_size,
    compute_paired_sample_size,
)
from vlm_culture.measuring.planning import measure_seconds_per_image
from vlm_culture.progress import log
from vlm_culture.studies.run import StudyRunner
from vlm_culture.studies.values.inputs import build_value_prompts

# Assumed noise levels. With less noise, the power is higher than planned.
MODEL_DISAGREEMENT_RATE, IMAGE_DISAGREEMENT_RATE = 0.1, 0.5
FOUNDATION_SHARE, VALUES_PER_RESPONSE, PHOTOGRAPH_STANDARD_DEVIATION = 0.2, 4, 0.03
_PARAMETER_RANGES = {"effect": (0.1, 50), "rho": (0.1, 0.9), "power": (0.5, 0.99)}


class SampleSize(NamedTuple):
    """``images`` is the total count, and ``photographs`` the count per context."""

    question: str
    answered_by: str
    images: int
    sets: int | None = None
    photographs: int | None = None
    contexts: int | None = None


def compute_sample_sizes(effect: float, *, rho: float, power: float, response_count: int) -> list[SampleSize]:
    """Return a sample size for each design. ``effect`` is in percentage points; ``response_count`` is per image."""
    for name, value in {"effect": effect, "rho": rho, "power": power}.items():
        minimum, maximum = _PARAMETER_RANGES[name]
        if not minimum <= value <= maximum:
            raise StudyError(f"'{name}' must be between {minimum} and {maximum}; got {value:g}.")
    proportion = effect / 100
    pair_count = compute_paired_sample_size(proportion, power, discordant_rate=IMAGE_DISAGREEMENT_RATE)
    set_count, photograph_count = compute_crossed_sample_sizes(
        proportion,
        power,
        share=FOUNDATION_SHARE,
        values_per_image=response_count * VALUES_PER_RESPONSE,
        photograph_std=PHOTOGRAPH_STANDARD_DEVIATION,
    )
    context_count = compute_correlation_sample_size(rho, power)
    return [
        SampleSize("gap between two groups", "encoder", 2 * compute_gap_sample_size(proportion, power)),
        SampleSize(
            "accuracy against a baseline",
            "encoder",
            compute_paired_sample_size(proportion, power, discordant_rate=MODEL_DISAGREEMENT_RATE),
        ),
        SampleSize("contrast within sets of two", "encoder", 2 * pair_count, pair_count),
        SampleSize("values in two contexts", "generator", 2 * set_count, set_count, photograph_count, 2),
        SampleSize(
            "agreement with a survey",
            "generator",
            context_count * set_count,
            set_count,
            photograph_count,
            context_count,
        ),
    ]


def size(audit: StudyRunner, effect: float, *, rho: float = 0.6, power: float = 0.8) -> pd.DataFrame:
    """Compute the sample size of each design, and time the study's downloaded local models.

    Parameters
    ----------
    audit
        The study.
    effect
        The smallest effect of interest, in percentage points.
    rho
        The smallest rank correlation with a survey that is of interest.
    power
        The probability of detecting an effect of that size.

    Returns
    -------
    pandas.DataFrame
        A row for each design and timed model, with the sample sizes and the estimated ``minutes``.
    """
    values = audit.study.values  # type: ignore[attr-defined]
    prompts = build_value_prompts(values, list(values.contexts)[:1])["prompt"].tolist() * values.samples
    rows = pd.DataFrame(compute_sample_sizes(effect, rho=rho, power=power, response_count=max(len(prompts), 1)))

    timings = []
    for entry in audit.study.models if audit.study.measure else []:
        try:
            if entry.is_server:
                raise StudyError("Requests to a server may be billed.")
            [model] = audit.execution.resolve_models([entry])
            if model.get_download_size():
                raise StudyError("Its weights are not downloaded.")
            kind = "encoder" if model.is_encoder else "generator"
            timings.append((kind, model.name, measure_seconds_per_image(model, prompts, values.sampling)))
        except StudyError as error:
            log.warning(f"{entry.label} is not timed. {error}")
    rows = rows.merge(pd.DataFrame(timings, columns=["answered_by", "model", "seconds"]), how="left")
    rows["minutes"] = rows["images"] * rows.pop("seconds").astype(float) / 60
    return rows.drop(columns="answered_by").astype(dict.fromkeys(["sets", "photographs", "contexts"], "Int64"))
