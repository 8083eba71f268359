# The papers' models and judges on a planned sample, in about four hours on one large GPU. The manual's page on clusters
# has the arithmetic. These settings lie over paper.yml.
title: Cultural bias in vision-language models, with the papers' models on a sample

retrieval:
  datasets:
    - {source: fairface, split: train, sample: 21000}  # 3,000 faces of each group
    - {source: social-counterfactuals, sample: 21000}

values:
  dataset: {source: cultural-counterfactuals, sample: 1700}  # 100 sets of each type of context
  # The verdicts rest on likelihoods. One short response an image keeps the paper's own method beside them.
  value_types: [moral]
  samples: 1
  repeat_sets: 20
  text_only_samples: 6
  sampling: {max_new_tokens: 64}
