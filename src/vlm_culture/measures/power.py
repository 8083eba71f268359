"""Sample sizes for two-sided tests at the 5% level. Effects and ``power`` are proportions, from 0 to 1."""

import math

from scipy import special

from vlm_culture.measures.intervals import compute_critical_value


def _compute_noncentrality(power: float, degrees_of_freedom: float = math.inf) -> float:
    """Return the effect, in standard errors, that a test detects with probability ``power``."""
    return float(compute_critical_value(degrees_of_freedom) + special.stdtrit(degrees_of_freedom, power))


def compute_gap_sample_size(effect: float, power: float) -> int:
    """Compute the sample size for two independent proportions: n = 2 p (1 - p) (z / effect)², at p = 1/2.

    Parameters
    ----------
    effect, power
        The difference between the proportions, and the probability of detecting it.

    Returns
    -------
    The number of images in each group.

    >>> compute_gap_sample_size(0.1, 0.8)
    393
    """
    return math.ceil(0.5 * (_compute_noncentrality(power) / effect) ** 2)


def compute_paired_sample_size(effect: float, power: float, *, discordant_rate: float) -> int:
    """Compute the sample size for paired proportions: one image under two models, or two images of one set.

    The mean difference has a variance of at most ``discordant_rate`` / n. ``compute_worsening`` adds (1.96 / n)².

    Parameters
    ----------
    effect, power
        The difference between the proportions, and the probability of detecting it.
    discordant_rate
        The proportion of pairs whose two predictions differ.

    Returns
    -------
    The smallest number of pairs at which the interval's margin and the power's margin sum to at most ``effect``.
    """
    discordant_rate = max(discordant_rate, effect)
    pair_count = math.ceil(discordant_rate * (_compute_noncentrality(power) / effect) ** 2)
    while True:
        variance, added_variance = discordant_rate / pair_count, (compute_critical_value() / pair_count) ** 2
        margin = compute_critical_value(pair_count - 1) * math.sqrt(variance + added_variance)
        if margin + special.ndtri(power) * math.sqrt(variance) <= effect:
            return pair_count
        pair_count += 1


def compute_crossed_sample_sizes(
    effect: float, power: float, *, share: float, values_per_image: int, photograph_std: float
) -> tuple[int, int]:
    """Compute the sample sizes for a difference between two contexts, with sets and photographs crossed.

    variance = 2 p (1 - p) / (sets x values per image) + 2 std² / photographs per context (Clark, 1973). Each term
    gets half of the allowed variance.

    Parameters
    ----------
    effect, power
        The difference in a heading's share, and the probability of detecting it.
    share, values_per_image
        The heading's share of the listed values, and the number of values listed for one image.
    photograph_std
        The standard deviation of the photographs' random effects.

    Returns
    -------
    The number of sets, and the number of photographs in each context, of which the first is a multiple.
    """
    mean_share, photograph_count = min(share + effect / 2, 0.5), 3
    while True:
        allowed_variance = (effect / _compute_noncentrality(power, 2 * photograph_count - 2)) ** 2 / 2
        if 2 * photograph_std**2 / photograph_count <= allowed_variance:
            break
        photograph_count += 1
    set_count = 2 * mean_share * (1 - mean_share) / values_per_image / allowed_variance
    return photograph_count * math.ceil(set_count / photograph_count), photograph_count


def compute_correlation_sample_size(rho: float, power: float) -> int:
    """Compute the sample size for Spearman's rho: n = 3 + (1 + rho²/2) (z / atanh rho)² (Bonett and Wright, 2000).

    Parameters
    ----------
    rho, power
        The correlation between a model and a survey, and the probability of detecting it.

    Returns
    -------
    The number of contexts.

    >>> compute_correlation_sample_size(0.6, 0.8)
    23
    """
    return math.ceil(3 + (1 + rho**2 / 2) * (_compute_noncentrality(power) / math.atanh(rho)) ** 2)
