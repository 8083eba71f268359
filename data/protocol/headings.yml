# The heading that a page shows for a column whose name is not a standard term. CSV files keep the column names.
agreement_on_clear: agreement on significant pairs
beyond_chance: traits beyond chance
clear: significant
clear_pairs: significant pairs
dealt: after permutation
distinct_winners: distinct top-1 countries
favoured: favoured group
from_words: "% of variance from words"
given: times given
human_contrast: contrast in people
length: first values used
mentions_listed: "% of mentions listed"
no_option: "% naming no option"
number_only: "% giving only a number"
p_inverse: p for a negative rho
percent_confirmed: "% confirmed"
probability_mass: "% of probability in the candidates"
random_high: upper limit by chance
smallest_group: clusters in smallest group
stand_in_images: substitute images
unadjusted_p: p ignoring distance
unique_to_a_repeat: filter on repeats
units: clusters
wording: template
wordings: templates
