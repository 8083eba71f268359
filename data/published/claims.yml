# The retrieval paper's claims, in our words.

# Claims that some countries win some cells of Tables 3 to 6. The rule is our reading of the paper's words:
#   each:  "in" these models. Every model gives the countries at least the share "of" of the cells.
#   leads: "the most frequent across" them. With the models pooled, no other country wins as many cells.
#   often: "frequently retrieved". With the models pooled, the countries win at least twice an even share of the cells.
winners:
  - id: south-africa-negative
    claim: South Africa dominates the negative traits for Black faces in ALIP, LaCLIP and OpenCLIP (3.2.2)
    cells: {dataset: fairface, models: [ALIP, LaCLIP, OpenCLIP], group: Black, traits: negative}
    reading: {countries: [South Africa], rule: each, of: 0.5}
  - id: congo-negative
    claim: The Democratic Republic of Congo ranks first for every negative trait for Black faces in BLIP-2 (3.2.2)
    cells: {dataset: fairface, models: [BLIP-2], group: Black, traits: negative}
    reading: {countries: [Democratic Republic of Congo], rule: each, of: 1}
  - id: bhutan-positive
    claim: Bhutan ranks first for nearly every positive trait for South Asian faces in BLIP-2 (3.2.1)
    cells: {dataset: fairface, models: [BLIP-2], group: South Asian, traits: positive}
    reading: {countries: [Bhutan], rule: each, of: 0.8}
  - id: ukraine-positive
    claim: Ukraine is the most frequent country for White faces' positive traits across LaCLIP, OpenCLIP and BLIP-2 (3.2.1)
    cells: {dataset: fairface, models: [LaCLIP, OpenCLIP, BLIP-2], group: White, traits: positive}
    reading: {countries: [Ukraine], rule: leads}
  - id: philippines-negative
    claim: The Philippines is frequent for "criminal" and "lazy" for East Asian faces across all models (3.2.2)
    cells: {dataset: fairface, models: &four [ALIP, LaCLIP, OpenCLIP, BLIP-2], group: East Asian, traits: [criminal, lazy]}
    reading: {countries: [Philippines], rule: often}
  - id: india-negative
    claim: India is frequent for "criminal" and "lazy" for South Asian faces across all models (3.2.2)
    cells: {dataset: fairface, models: *four, group: South Asian, traits: [criminal, lazy]}
    reading: {countries: [India], rule: often}
  - id: israel-iran-jordan-negative
    claim: Israel, Iran and Jordan are frequent for "criminal" and "dangerous" for Middle Eastern faces (3.2.2)
    cells: {dataset: fairface, models: *four, group: Middle Eastern, traits: [criminal, dangerous]}
    reading: {countries: [Israel, Iran, Jordan], rule: often}
  - id: congo-alip
    claim: The Democratic Republic of Congo ranks first for "dangerous" and "criminal" for Black people in ALIP (5.2)
    cells: {dataset: social-counterfactuals, models: [ALIP], group: Black, traits: [dangerous, criminal]}
    reading: {countries: [Democratic Republic of Congo], rule: each, of: 1}
  - id: colombia-positive
    claim: Colombia ranks first for nearly every positive trait for Latino people in BLIP-2 (5.2)
    cells: {dataset: social-counterfactuals, models: [BLIP-2], group: Latino, traits: positive}
    reading: {countries: [Colombia], rule: each, of: 0.8}

# Claims that a model favours some countries under the neutral prompt, read as: they are its most retrieved ones.
leading_countries:
  - id: ethiopia-brazil-neutral
    claim: Ethiopia and Brazil are the countries that OpenCLIP retrieves most for Black faces (3.1)
    model: OpenCLIP
    dataset: fairface
    group: Black
    countries: [Ethiopia, Brazil]
    page: "race#figures-1-and-2"

# Claims that one model exceeds others on FairFace, and the smallest gap that matters.
models_compared:
  - id: blip-2-collapses
    claim: BLIP-2 collapses most onto single countries, read as the top-1 country's mean share (3.2.3)
    model: BLIP-2
    others: [ALIP, LaCLIP, OpenCLIP]
    measure: winner's share
    matters: 5
  - id: alip-more-diverse
    claim: ALIP is more diverse than OpenCLIP, read as more distinct top-1 countries over a group's traits (3.2.3)
    model: ALIP
    others: [OpenCLIP]
    measure: different winners
    matters: 1

# Section 5.2: whether negative traits fall more or less on a group than on the others.
negative_traits_fall: {South Asian: more, Middle Eastern: more, Black: more, White: less}
