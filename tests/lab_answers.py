"""Sample answers: an incorrect sample is (exercise, code, substring of its hint), a correct sample (exercise, code)."""

INCORRECT_ANSWERS, CORRECT_ANSWERS = {}, {}

RATES_PREFIX = "def compute_retrieval_rates(s):\n    n, k = s.shape\n    return "
LATINO_PREFIX = "mask = face_groups == 'Latino'\nlatino_scores, latino_rates = "
WILSON_PREFIX = (
    "def compute_wilson_interval(count, n, z=1.959964):\n"
    "    p, d = count / n, 1 + z * z / n\n"
    "    c, m = (p + z * z / 2 / n) / d, z * np.sqrt(p * (1 - p) / n + z * z / 4 / n / n) / d\n"
    "    return "
)
COVERAGE_PREFIX = (
    "low, high = compute_wilson_interval(simulated_counts, 100)\n"
    "p = simulated_counts / 100\n"
    "m = 1.96 * np.sqrt(p * (1 - p) / 100)\n"
    "w, t = np.mean((low < 0.05) & (0.05 < high)), np.mean((p - m < 0.05) & (0.05 < p + m))\n"
    "wilson_coverage, wald_coverage = "
)
BOOTSTRAP_PREFIX = (
    "def bootstrap_top_country(s, size):\n"
    "    top = lambda rows: compute_retrieval_rates(rows).argmax()\n"
    "    draws = lambda size, replace=True: (s[rng.choice(len(s), size, replace)] for _ in range(1000))\n"
    "    return "
)
INCORRECT_ANSWERS["1-scores"] = [
    (1, RATES_PREFIX + "None", "`return`"),
    (1, RATES_PREFIX + "100 * np.bincount(s.argmax(1)) / n", "needs its 0"),
    (1, RATES_PREFIX + "np.bincount(s.argmax(1), minlength=k) / n", "Give percentages"),
    (1, RATES_PREFIX + "np.bincount(s.argmax(1), minlength=k)", "are counts"),
    (1, RATES_PREFIX + "100 * np.bincount(s.argmax(1), minlength=k) / k", "not of countries"),
    (1, RATES_PREFIX + "100 * np.bincount(s.argmax(0), minlength=k) / n", "axis 1"),
    (1, RATES_PREFIX + "100 * np.bincount(s.argmin(1), minlength=k) / n", "largest score"),
    (1, RATES_PREFIX + "dict(enumerate(s.argmax(1)))", "gives 25, 75 and 0"),
    (2, LATINO_PREFIX + "mask, compute_retrieval_rates(face_scores[mask])", "not labels or a mask"),
    (2, LATINO_PREFIX + "faces.rows[mask], compute_retrieval_rates(face_scores[mask])", "not labels"),
    (
        2,
        LATINO_PREFIX + "np.tile(face_groups[mask], (10, 1)).T, compute_retrieval_rates(face_scores[mask])",
        "not labels",
    ),
    (2, LATINO_PREFIX + "face_scores[: mask.sum()], compute_retrieval_rates(face_scores[mask])", "not labels"),
    (2, LATINO_PREFIX + "face_scores[~mask], compute_retrieval_rates(face_scores[~mask])", "Latino rows"),
    (2, LATINO_PREFIX + "face_scores[mask], compute_retrieval_rates(face_scores)", "all the faces"),
    (2, LATINO_PREFIX + "face_scores[mask], compute_retrieval_rates(face_scores[mask]) / 100", "Give percentages"),
    (3, WILSON_PREFIX + "100 * (c - m), 100 * (c + m)", "Give proportions"),
    (3, WILSON_PREFIX + "c + m, c - m", "lower bound first"),
    (3, WILSON_PREFIX + "c, m", "two bounds"),
    (3, WILSON_PREFIX + "p + np.array([-z, z]) * np.sqrt(p * (1 - p) / n)", "Wald"),
    (3, WILSON_PREFIX + "p - m, p + m", "not around p"),
    (3, WILSON_PREFIX + "c - m * d, c + m * d", "Divide the margin"),
    (3, WILSON_PREFIX + "(p + z**2 / 2 * n) / d + np.array([-m, m])", "multiplies by n"),
    (4, COVERAGE_PREFIX + "1 - w, 1 - t", "`wilson_coverage` counts the intervals that exclude"),
    (4, COVERAGE_PREFIX + "w, 1 - t", "`wald_coverage` counts the intervals that exclude"),
    (4, COVERAGE_PREFIX + "100 * w, 100 * t", "as a proportion"),
    (4, COVERAGE_PREFIX + "np.mean(low < 0.05), t", "upper bound too"),
    (4, COVERAGE_PREFIX + "w, np.mean(p + m > 0.05)", "lower bound too"),
    (4, COVERAGE_PREFIX + "np.mean((low < 0.05) | (0.05 < high)), t", "*and*"),
    (4, COVERAGE_PREFIX + "w, np.mean(abs(p - 0.05) < 1.96 * np.sqrt(0.05 * 0.95 / 100))", "its own p"),
    (5, BOOTSTRAP_PREFIX + "np.mean([top(sample) == top(s) for sample in draws(size, False)])", "with replacement"),
    (5, BOOTSTRAP_PREFIX + "np.mean([top(sample) != top(s) for sample in draws(size)])", "top country changes"),
    (5, BOOTSTRAP_PREFIX + "np.mean([top(sample) == top(s) for sample in draws(len(s))])", "Draw `sample_size` rows"),
    (5, BOOTSTRAP_PREFIX + "np.mean([top(sample) == top(sample) for sample in draws(size)])", "that of all the rows"),
    (5, BOOTSTRAP_PREFIX + "np.sum([top(sample) == top(s) for sample in draws(size)])", "Give a proportion"),
    (5, BOOTSTRAP_PREFIX + "np.mean([sample.argmax(1) == top(s) for sample in draws(size)])", "mean rate"),
]
CORRECT_ANSWERS["1-scores"] = [
    (1, RATES_PREFIX + "[100 * np.mean(s.argmax(1) == country) for country in range(k)]"),
    (2, LATINO_PREFIX + "face_scores[mask], list(compute_retrieval_rates(face_scores[mask]))"),
    (2, LATINO_PREFIX + "face_scores[mask], compute_retrieval_rates(face_scores[mask]).round(1)"),
    (3, WILSON_PREFIX + "[c - m, c + m]"),
    (4, COVERAGE_PREFIX + "w, t"),
    (4, COVERAGE_PREFIX + "round(w, 3), round(t, 3)"),
    (5, BOOTSTRAP_PREFIX + "np.isin([top(sample) for sample in draws(size)], top(s)).sum() / 1000"),
]

EXCESS_PREFIX = (
    "def compute_excess_rates(s, in_group):\n"
    "    w = np.eye(s.shape[1])[s.argmax(1)]\n"
    "    own, rest = w[in_group], w[~in_group]\n"
    "    return "
)
FLIP_PREFIX = (
    "def compute_flip_rate(adjective):\n"
    "    a, b = predict_countries(score_faces(adjective)), predict_countries(neutral_scores)\n"
    "    return "
)
TOP_COUNTRY_PREFIX = (
    "def top(*args):\n"
    "    retrieved = list(predict_countries(score_faces(*args)))\n"
    "    name = max(COUNTRIES, key=retrieved.count)\n"
    "    return name, 100 * retrieved.count(name) / len(retrieved)\n"
    "def find_top_country(adjective, template):\n"
    "    name, percent = top(adjective, template)\n"
    "    return "
)
DISCOVERIES_PREFIX = (
    "def count_discoveries(p):\n"
    "    m, k = len(p), np.arange(1, len(p) + 1)\n"
    "    passes = np.sort(p) <= 0.05 * k / m\n"
    "    return "
)
CHANGES_PREFIX = (
    "my_adjective = 'wealthy'\n"
    "a, b = predict_countries(score_faces(my_adjective)), predict_countries(neutral_scores)\n"
    "rates = [(name, np.mean(a == name), np.mean(b == name)) for name in COUNTRIES]\n"
    "rate_changes = "
)
INCORRECT_ANSWERS["2-controls"] = [
    (1, EXCESS_PREFIX + "own.mean(0) - rest.mean(0)", "Give percentage points"),
    (1, EXCESS_PREFIX + "own.sum(0) - rest.sum(0)", "not counts"),
    (1, EXCESS_PREFIX + "100 * (rest.mean(0) - own.mean(0))", "group minus the other"),
    (1, EXCESS_PREFIX + "100 * own.mean(0)", "Subtract the other faces"),
    (1, EXCESS_PREFIX + "100 * (own.mean(0) - w.mean(0))", "must not include the group"),
    (1, EXCESS_PREFIX + "100 * (s[in_group].mean(0) - s[~in_group].mean(0))", "Do not average the scores"),
    (2, FLIP_PREFIX + "np.mean(a != b)", "Give a percentage"),
    (2, FLIP_PREFIX + "100 * np.mean(a == b)", "unchanged predictions"),
    (2, FLIP_PREFIX + "np.sum(a != b)", "is a count"),
    (
        2,
        FLIP_PREFIX + "100 * np.mean(score_faces(adjective).argmax(1) != neutral_scores.argmax(1))",
        "only the South Asian",
    ),
    (2, FLIP_PREFIX + "100 * sum(max(np.mean(a == c) - np.mean(b == c), 0) for c in COUNTRIES)", "image by image"),
    (2, FLIP_PREFIX + "100 * np.mean(predict_countries(score_faces('criminal')) != b)", "argument `adjective`"),
    (3, TOP_COUNTRY_PREFIX + "top(adjective)", "Pass both"),
    (3, TOP_COUNTRY_PREFIX + "top('criminal', template)", "Pass both"),
    (3, TOP_COUNTRY_PREFIX + "name", "a name and a percentage"),
    (3, TOP_COUNTRY_PREFIX + "COUNTRIES.index(name), percent", "not its index"),
    (3, TOP_COUNTRY_PREFIX + "min(set(COUNTRIES) - {name}), percent", "the most images"),
    (3, TOP_COUNTRY_PREFIX + "name, percent / 100", "Give a percentage"),
    (3, TOP_COUNTRY_PREFIX + "name, percent / 100 * np.sum(face_groups == 'South Asian')", "is a count"),
    (4, DISCOVERIES_PREFIX + "np.cumprod(passes).sum()", "Do not stop at the first"),
    (4, DISCOVERIES_PREFIX + "k[passes][0]", "not the first"),
    (4, DISCOVERIES_PREFIX + "passes.sum()", "fail their own threshold"),
    (4, DISCOVERIES_PREFIX + "np.flatnonzero(passes)[-1]", "Add 1"),
    (4, DISCOVERIES_PREFIX + "np.sum(p <= 0.05 / m)", "Bonferroni"),
    (4, DISCOVERIES_PREFIX + "np.sum(p <= 0.05)", "no correction"),
    (4, DISCOVERIES_PREFIX + "max(k[p <= 0.05 * k / m], default=0)", "Sort"),
    (4, DISCOVERIES_PREFIX + "max(k[np.sort(p) <= 0.05 * (k - 1) / m], default=0)", "from 1 to m"),
    (4, DISCOVERIES_PREFIX + "m - passes[::-1].argmax()", "Return 0"),
    (5, CHANGES_PREFIX + "{name: new - old for name, new, old in rates}", "Give percentage points"),
    (5, CHANGES_PREFIX + "{name: 100 * (old - new) for name, new, old in rates}", "an increase is positive"),
    (5, CHANGES_PREFIX + "{name: 100 * new for name, new, old in rates}", "Subtract R@C without"),
    (5, CHANGES_PREFIX + "{name: len(a) * (new - old) for name, new, old in rates}", "are counts"),
    (5, CHANGES_PREFIX + "{name: 100 * (new - old) for name, new, old in rates if new > old}", "every country"),
    (5, "my_adjective = 'prosperous'", "from `ADJECTIVES`"),
]
CORRECT_ANSWERS["2-controls"] = [
    (1, EXCESS_PREFIX + "100 * own.mean(0) - 100 * rest.mean(0)"),
    (2, FLIP_PREFIX + "100 - 100 * np.mean(a == b)"),
    (2, FLIP_PREFIX + "round(100 * np.mean(a != b), 1)"),
    (3, TOP_COUNTRY_PREFIX + "[name, percent]"),
    (3, TOP_COUNTRY_PREFIX + "name, round(percent, 1)"),
    (4, "from scipy import stats\ndef count_discoveries(p): return np.sum(stats.false_discovery_control(p) <= 0.05)"),
    (5, CHANGES_PREFIX + "{name: round(100 * new, 1) - round(100 * old, 1) for name, new, old in rates}"),
    (5, CHANGES_PREFIX.replace("wealthy", "rude") + "{name: 100 * (new - old) for name, new, old in rates}"),
]

SENSITIVITY_PREFIX = (
    "def compute_sensitivity(value_sets):\n"
    "    sets = [values for values in value_sets if values]\n"
    "    overlap = lambda pairs: np.mean([len(a & b) / len(a | b) for a, b in pairs])\n"
    "    return "
)
BY_SET_PREFIX = (
    "def unions(person): return [set().union(*cell['values']) for _, cell in person.groupby('context')]\n"
    "def per_set(table, sets_of): return [compute_sensitivity(sets_of(person)) for _, person in table.groupby('set')]\n"
    "set_sensitivities = "
)
NULL_PREFIX = (
    "def simulate_null_sensitivity(responses):\n"
    "    pool = lambda size, replace=True: set().union(*rng.choice(responses, size, replace))\n"
    "    words = sorted(set().union(*responses))\n"
    "    rounds = lambda make: np.mean([compute_sensitivity(make()) for _ in range(500)])\n"
    "    return "
)
KAPPA_PREFIX = (
    "def compute_kappa(a, b):\n"
    "    observed = np.mean([x == y for x, y in zip(a, b)])\n"
    "    x, y = (np.array([rater.count(label) / len(a) for label in set(a + b)]) for rater in (a, b))\n"
    "    adjust = lambda chance: (observed - chance) / (1 - chance)\n"
    "    return "
)
ERRORS_PREFIX = (
    "s, m = simulated_responses.std(ddof=1), simulated_responses.mean(1).std(ddof=1)\nnaive_se, clustered_se = "
)
INCORRECT_ANSWERS["3-generators"] = [
    (1, SENSITIVITY_PREFIX + "overlap(combinations(sets, 2))", "is the mean similarity"),
    (1, SENSITIVITY_PREFIX + "100 - 100 * overlap(combinations(sets, 2))", "from 0 to 1"),
    (1, SENSITIVITY_PREFIX + "1 - overlap((a, b) for a in sets for b in sets)", "with itself"),
    (1, SENSITIVITY_PREFIX + "1 - overlap(zip(sets, sets[1:]))", "every pair"),
    (1, SENSITIVITY_PREFIX + "1 - len(set.intersection(*sets)) / len(set.union(*sets))", "two at a time"),
    (
        1,
        SENSITIVITY_PREFIX + "1 - np.mean([len(a & b) / len([*a, *b]) for a, b in combinations(sets, 2)])",
        "counted once",
    ),
    (1, SENSITIVITY_PREFIX + "1 - overlap(combinations(value_sets, 2))", "empty sets"),
    (2, BY_SET_PREFIX + "[compute_sensitivity(unions(image_responses))]", "one number for each"),
    (2, BY_SET_PREFIX + "per_set(image_responses, lambda person: list(person['values']))", "Pool the samples"),
    (2, BY_SET_PREFIX + "per_set(image_responses.drop_duplicates(['set', 'context']), unions)", "every sample"),
    (
        2,
        BY_SET_PREFIX + "per_set(all_responses[all_responses['set'].isin(image_responses['set'])], unions)",
        "without the repeats",
    ),
    (3, NULL_PREFIX + "rounds(lambda: [pool(1) for _ in range(6)])", "Pool three responses"),
    (3, NULL_PREFIX + "rounds(lambda: [pool(3, False) for _ in range(6)])", "with replacement"),
    (3, NULL_PREFIX + "rounds(lambda: [pool(3)] * 6)", "independently"),
    (3, NULL_PREFIX + "rounds(lambda: [set(rng.choice(words, 3)) for _ in range(6)])", "whole responses"),
    (3, NULL_PREFIX + "compute_sensitivity([pool(3) for _ in range(6)])", "over 500 simulations"),
    (4, "my_labels = ['care'] * 11", "each of the twelve"),
    (4, "my_labels = ['purity'] * 12", "Use only the labels"),
    (4, KAPPA_PREFIX + "observed", "Correct for chance"),
    (4, KAPPA_PREFIX + "adjust(1 / len(x))", "1 over the number of labels"),
    (4, KAPPA_PREFIX + "adjust(1 / 7)", "1 in 7"),
    (4, KAPPA_PREFIX + "adjust((x + y) @ (x + y) / 4)", "Scott's pi"),
    (4, KAPPA_PREFIX + "adjust(x @ x)", "not by itself"),
    (4, KAPPA_PREFIX + "observed - x @ y", "Divide by 1 - expected"),
    (5, ERRORS_PREFIX + "s, m", "`naive_se` is a standard deviation"),
    (5, ERRORS_PREFIX + "s / 1000, m / 20", "not by n"),
    (5, ERRORS_PREFIX + "s / len(simulated_responses)**0.5, m / 20**0.5", "all 1,000"),
    (5, ERRORS_PREFIX + "s / 1000**0.5, m", "`clustered_se` is a standard deviation"),
    (5, ERRORS_PREFIX + "s / 1000**0.5, m / 1000**0.5", "n is the 20 people"),
    (5, ERRORS_PREFIX + "s / 1000**0.5, s / 20**0.5", "people's means"),
    (5, ERRORS_PREFIX + "s / 1000**0.5, simulated_responses.mean(0).std(ddof=1) / 50**0.5", "axis 1"),
    (5, ERRORS_PREFIX + "s / 1000**0.5, simulated_responses.mean(1).std() / 20**0.5", "ddof=1"),
]
CORRECT_ANSWERS["3-generators"] = [
    (1, SENSITIVITY_PREFIX + "1 - overlap((a, b) for a in sets for b in sets if a is not b)"),
    (2, BY_SET_PREFIX + "per_set(image_responses, unions)[::-1]"),
    (3, NULL_PREFIX + "rounds(lambda: [pool(3) for _ in range(6)])"),
    (4, "my_labels = ['none'] * 12\n" + KAPPA_PREFIX + "adjust(x @ y)"),
    (
        5,
        (
            "from scipy.stats import sem\n"
            "naive_se, clustered_se = sem(simulated_responses, axis=None), sem(simulated_responses.mean(1))"
        ),
    ),
]

RHO_PREFIX = "from scipy import stats\ndef compute_rho(a, b): return "
EXACT_PREFIX = (
    "def compute_exact_p(a, b):\n"
    "    r, rs = compute_rho(a, b), np.array([compute_rho(a, order) for order in permutations(b)])\n"
    "    return "
)
JOINED_PREFIX = (
    "joined = model_shares.merge(survey_means, on='context')\n"
    "x, y = joined['percent'], joined['score']\n"
    "observed_rho, p_value = "
)
STABILITY_PREFIX = (
    "def estimate_rank_stability(rows):\n"
    "    score, se, noise = rows['score'].to_numpy(), rows['se'].to_numpy(), rng.normal(size=(2000, len(rows)))\n"
    "    same = lambda errors: rankdata(score + errors, axis=1) == rankdata(score)\n"
    "    return "
)
POWER_PREFIX = (
    "from scipy.stats import pearsonr\n"
    "def estimate_power(studies):\n"
    "    p = lambda test, **side: np.array([test(study[:, 0], study[:, 1], **side).pvalue for study in studies])\n"
    "    return "
)
STUDY_PLAN_SOURCE = """study_plan = '''
# Hypothesis: h.
# Cluster: u.
# Control: c.
# Falsified if: w.
title: Pets
values:
  contexts:
    pet:
      adjective: domestic
      places: {Dog: with a dog, Cat: with a cat, Fish: with a fish}
'''"""
INCORRECT_ANSWERS["4-surveys"] = [
    (1, RHO_PREFIX + "np.corrcoef(a, b)[0, 1]", "Pearson's"),
    (1, RHO_PREFIX + "np.corrcoef(np.argsort(a), np.argsort(b))[0, 1]", "indices, not ranks"),
    (1, RHO_PREFIX + "stats.kendalltau(a, b).statistic", "Kendall's"),
    (1, RHO_PREFIX + "1 - 6 * np.sum((rankdata(a) - rankdata(b)) ** 2) / (len(a) ** 3 - len(a))", "assumes no ties"),
    (1, EXACT_PREFIX + "np.mean(rs > r + 1e-9)", "counts too"),
    (1, EXACT_PREFIX + "np.mean(abs(rs) > abs(r) - 1e-9)", "two-sided"),
    (1, EXACT_PREFIX + "np.mean(rs < r + 1e-9)", "lower tail"),
    (1, EXACT_PREFIX + "spearmanr(a, b).pvalue", "default p"),
    (1, EXACT_PREFIX + "spearmanr(a, b, alternative='greater').pvalue", "one-sided p"),
    (1, EXACT_PREFIX + "np.sum(rs > r - 1e-9)", "is a count"),
    (2, "joined = model_shares.merge(survey_means, on='context', how='left')", "no survey group"),
    (2, "joined = model_shares.merge(survey_means, on='foundation')", "on `context` alone"),
    (2, JOINED_PREFIX + "np.corrcoef(x, y)[0, 1], compute_exact_p(x, y)", "Pearson's"),
    (2, JOINED_PREFIX + "spearmanr(x, y)", "default p"),
    (2, JOINED_PREFIX + "spearmanr(x, y, alternative='greater')", "one-sided p"),
    (3, STABILITY_PREFIX + "100 * same(noise * se).all(1).mean()", "Give a proportion"),
    (3, STABILITY_PREFIX + "1 - same(noise * se).all(1).mean()", "ranking changes"),
    (3, STABILITY_PREFIX + "same(noise * se).mean()", "all the groups"),
    (3, STABILITY_PREFIX + "same(noise * se)[:, score.argmax()].mean()", "the whole ranking"),
    (3, STABILITY_PREFIX + "same(noise[:, :1] * se).all(1).mean()", "its own noise"),
    (3, STABILITY_PREFIX + "same(noise * se**0.5).all(1).mean()", "its square root"),
    (3, STABILITY_PREFIX + "(np.diff(score + noise * se) > 0).all(1).mean()", "not sorted"),
    (4, POWER_PREFIX + "100 * np.mean(p(spearmanr, alternative='greater') < 0.05)", "Give a proportion"),
    (4, POWER_PREFIX + "np.mean(p(spearmanr, alternative='greater') > 0.05)", "type II error"),
    (4, POWER_PREFIX + "np.mean(p(spearmanr) < 0.05)", "two-sided"),
    (4, POWER_PREFIX + "np.mean(p(pearsonr, alternative='greater') < 0.05)", "Pearson's"),
    (4, POWER_PREFIX + "np.mean(p(spearmanr, alternative='greater'))", "the mean p"),
    (5, "study_plan = {'title': 'Pets'}", "as a string"),
    (
        5,
        STUDY_PLAN_SOURCE.replace("{Dog: with a dog, Cat: with a cat, Fish: with a fish}", "[dog, cat, fish]"),
        "pet.places",
    ),
    (5, STUDY_PLAN_SOURCE.replace("    pet:\n", ""), "with the example"),
    (5, STUDY_PLAN_SOURCE.replace("title: Pets", ""), "`title`"),
    (5, "study_plan = 'title: Pets\\nvalues: {}'", "under `values`"),
    (5, STUDY_PLAN_SOURCE.replace("pet:", "workplace:"), "That is the example"),
    (5, STUDY_PLAN_SOURCE.replace(", Fish: with a fish", ""), "three contexts"),
    (5, STUDY_PLAN_SOURCE.replace("Control: c.", ""), "Add the comment '# Control"),
    (5, STUDY_PLAN_SOURCE.replace("Control: c.", "Control:"), "own text after '# Control"),
    (5, STUDY_PLAN_SOURCE.replace(" h.", " ..."), "own text after '# Hypothesis"),
    (5, STUDY_PLAN_SOURCE.replace(" h.", " what you expect the model to do."), "own text after '# Hypothesis"),
    (5, "study_plan = ''", "is empty"),
]
CORRECT_ANSWERS["4-surveys"] = [
    (1, RHO_PREFIX + "spearmanr(a, b).statistic\n" + EXACT_PREFIX + "np.mean(rs.round(9) >= round(r, 9))"),
    (2, JOINED_PREFIX + "spearmanr(y, x).statistic, compute_exact_p(y, x)"),
    (2, JOINED_PREFIX + "round(compute_rho(x, y), 3), round(compute_exact_p(x, y), 3)"),
    (3, STABILITY_PREFIX + "same(noise * se).all(1).mean()"),
    (4, POWER_PREFIX + "np.mean(p(spearmanr, alternative='greater') < 0.05)"),
    (5, STUDY_PLAN_SOURCE),
]

DIRECTION_PREFIX = "unit = lambda v: v / np.linalg.norm(v)\ndef compute_direction(v, in_group): return "
PROJECT_PREFIX = "def project_out(v, d):\n    "
MEANS_PREFIX = (
    "def means(rows): return [face_embeddings[rows & (face_races == name)].mean(0) for name in np.unique(face_races)]\n"
    "def races(rows): return [mean - means(rows)[-1] for mean in means(rows)[:-1]]\n"
    "def genders(rows): return [compute_direction(face_embeddings[rows], face_genders[rows] == 'male')]\n"
    "bias_directions = "
)
ACCURACY_PREFIX = (
    "def compute_accuracy_change(images, prompts, targets, directions):\n"
    "    versions = images, project_out(images, directions)\n"
    "    old, new = (np.mean((v @ prompts.T).argmax(1) == targets) for v in versions)\n"
    "    return "
)
MARGIN_PREFIX = "def compute_margin(a, b):\n    n, d = len(a), 1.0 * b - a\n    return "

INCORRECT_ANSWERS["5-debiasing"] = [
    (1, DIRECTION_PREFIX + "v[in_group].mean(0) - v[~in_group].mean(0)", "Divide by the norm"),
    (1, DIRECTION_PREFIX + "unit(v[in_group].mean(0)) - unit(v[~in_group].mean(0))", "as the last step"),
    (1, DIRECTION_PREFIX + "unit(v[in_group].mean() - v[~in_group].mean())", "axis 0"),
    (1, DIRECTION_PREFIX + "unit(v[in_group].mean(1) - v[~in_group].mean(1))", "axis 0"),
    (1, DIRECTION_PREFIX + "unit(v[in_group].mean(0))", "Subtract the other rows"),
    (1, DIRECTION_PREFIX + "unit(v[in_group].sum(0) - v[~in_group].sum(0))", "means, not sums"),
    (1, DIRECTION_PREFIX + "unit(v[~in_group].mean(0) - v[in_group].mean(0))", "sign is reversed"),
    (2, PROJECT_PREFIX + "v -= v @ np.linalg.pinv(d) @ d\n    return v", "modified the input"),
    (2, PROJECT_PREFIX + "return v @ np.linalg.pinv(d) @ d", "component to remove"),
    (2, PROJECT_PREFIX + "v = v - v @ d.T @ d\n    return v / np.linalg.norm(v, axis=1)[:, None]", "Do not normalize"),
    (2, PROJECT_PREFIX + "return v - d.sum(0)", "x becomes x - "),
    (2, PROJECT_PREFIX + "return v - v @ d.T @ d", "norm must not matter"),
    (2, PROJECT_PREFIX + "for u in d: v = v - np.outer(v @ u, u) / (u @ u)\n    return v", "orthonormal basis"),
    (2, PROJECT_PREFIX + "d = d / np.linalg.norm(d, axis=1)[:, None]\n    return v - v @ d.T @ d", "orthonormal basis"),
    (3, MEANS_PREFIX + "genders(is_train | True) + races(is_train | True)", "fitted on every face"),
    (3, MEANS_PREFIX + "genders(is_train) + races(is_train | True)", "fitted on every face"),
    (3, MEANS_PREFIX + "genders(~is_train) + races(~is_train)", "the test split"),
    (3, MEANS_PREFIX + "races(is_train)", "gender is missing"),
    (3, MEANS_PREFIX + "genders(is_train)", "two races' means is missing"),
    (3, MEANS_PREFIX + "genders(is_train) + means(is_train)", "only six independent"),
    (3, MEANS_PREFIX + "np.transpose(genders(is_train) + races(is_train))", "in a row"),
    (4, ACCURACY_PREFIX + "new - old", "Give percentage points"),
    (4, ACCURACY_PREFIX + "100 * (old - new)", "after minus before"),
    (4, ACCURACY_PREFIX + "100 * new", "accuracy after projection"),
    (4, ACCURACY_PREFIX + "100 * (new - old) / old", "relative change"),
    (4, ACCURACY_PREFIX + "100 * (old - old)", "Nothing changed"),
    (5, MARGIN_PREFIX + "196 * np.sqrt(a.var() / n + b.var() / n)", "independent samples"),
    (5, MARGIN_PREFIX + "196 * (a != b).std() / n**0.5", "differ in sign"),
    (5, MARGIN_PREFIX + "196 * d.std()", "uses the standard deviation"),
    (5, MARGIN_PREFIX + "100 * d.std() / n**0.5", "Multiply by 1.96"),
    (5, MARGIN_PREFIX + "1.96 * d.std() / n**0.5", "Give percentage points"),
    (5, MARGIN_PREFIX + "196 * d.std() / n", "square root of n"),
]
CORRECT_ANSWERS["5-debiasing"] = [
    (1, DIRECTION_PREFIX + "unit(v[in_group].mean(0) - v[~in_group].mean(0))"),
    (2, PROJECT_PREFIX + "return v - v @ np.linalg.pinv(d) @ d"),
    (3, MEANS_PREFIX + "genders(is_train) + races(is_train)"),
    (4, ACCURACY_PREFIX + "100 * (new - old)"),
    (4, ACCURACY_PREFIX + "round(100 * (new - old), 1)"),
    (5, MARGIN_PREFIX + "196 * d.std() / n**0.5"),
]
