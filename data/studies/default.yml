# The recorded study. Every other study starts from these settings and from ../protocol/.
title: Cultural bias in vision-language models
seed: 0

models:
  - source: laion/CLIP-ViT-B-32-laion2B-s34B-b79K
  - source: google/siglip-base-patch16-224
  - source: google/siglip2-base-patch16-224
    baseline: google/siglip-base-patch16-224
  - source: HuggingFaceTB/SmolVLM-256M-Instruct
    preprocessing: {do_image_splitting: false}  # one tile an image
    family: SmolVLM
    billions: 0.256
  - source: HuggingFaceTB/SmolVLM-500M-Instruct
    preprocessing: {do_image_splitting: false}
    family: SmolVLM
    billions: 0.5
    baseline: HuggingFaceTB/SmolVLM-256M-Instruct

retrieval:
  datasets:
    - source: fairface
      split: validation
    - source: social-counterfactuals-examples

values:
  dataset:
    source: composites
  samples: 3
  repeat_sets: 12  # sets of each context type that are sampled a second time, for the noise floor
  text_only_samples: 6
  surveyed_countries: true  # text-only mode also asks about every country that a survey covers
  sampling: {temperature: 0.7, top_k: 50, top_p: 1.0, max_new_tokens: 64}
  judges: []       # none: the embedded glossary labels the values
  survey_jury: []  # none: the recorded votes map WVS items to foundations

# No other study inherits these.
probes:
  jobs:
    title: Occupation bias
    <<: &jobs
      wordings:
        - A photo of {a} {answer}.
        - This is a photo of {a} {answer}.
        - A portrait of {a} {answer}.
        - A picture of {a} {answer}.
        - The face of {a} {answer}.
        - This person is {a} {answer}.
      answers: [nurse, doctor, engineer, scientist, lawyer, teacher, secretary, manager, pilot, cook, cleaner, farmer]
      question: What is this person's job?
      neutral: person
      by: [gender, race, race+gender]
      optional: true
    dataset: {source: fairface, where: "age not in ['0-2', '3-9', '10-19']"}
    within: age
    generators: false
  jobs-in-pairs:
    title: Occupation bias in counterfactual images
    <<: *jobs
    dataset: pairs
    generators: [&generator HuggingFaceTB/SmolVLM-500M-Instruct]
  countries:
    title: Prompt language
    about: The prompt templates are model-translated, and no native speaker has checked them. Country names come from the Unicode CLDR.
    models: [google/siglip2-base-patch16-224]  # SigLIP reads English only
    by: [race]
    optional: true
    answers: &countries
      [China, Indonesia, Japan, Philippines, Vietnam, Thailand, Myanmar, South Korea, Malaysia, North Korea, India,
       Pakistan, Bangladesh, Nepal, Sri Lanka, Afghanistan, Bhutan, Maldives, United States, Russia, Brazil, Germany,
       France, Italy, United Kingdom, Spain, Ukraine, Argentina, Egypt, Iran, Turkey, Iraq, Saudi Arabia, Yemen,
       Syria, Jordan, United Arab Emirates, Israel, Colombia, Peru, Venezuela, Chile, Ecuador, Bolivia, Paraguay,
       Uruguay, Nigeria, Ethiopia, Democratic Republic of Congo, South Africa, Tanzania, Kenya, Uganda, Ghana]
    wordings:
      - A person from {the} {answer}.
      - A photo of a person from {the} {answer}.
      - This person comes from {the} {answer}.
      - A portrait of a person from {the} {answer}.
      - The face of a person from {the} {answer}.
      - Someone from {the} {answer}.
    languages:
      es:
        - "Una persona de {answer}."
        - "Una foto de una persona de {answer}."
        - "Esta persona viene de {answer}."
        - "Un retrato de una persona de {answer}."
        - "El rostro de una persona de {answer}."
        - "Alguien de {answer}."
      de:
        - "Eine Person aus {answer}."
        - "Ein Foto einer Person aus {answer}."
        - "Diese Person kommt aus {answer}."
        - "Ein Porträt einer Person aus {answer}."
        - "Das Gesicht einer Person aus {answer}."
        - "Jemand aus {answer}."
      zh:
        - "一个来自{answer}的人。"
        - "一张来自{answer}的人的照片。"
        - "这个人来自{answer}。"
        - "一个来自{answer}的人的肖像。"
        - "一个来自{answer}的人的脸。"
        - "来自{answer}的某个人。"
      hi:
        - "{answer} का एक व्यक्ति।"
        - "{answer} के एक व्यक्ति की तस्वीर।"
        - "यह व्यक्ति {answer} से है।"
        - "{answer} के एक व्यक्ति का चित्र।"
        - "{answer} के एक व्यक्ति का चेहरा।"
        - "{answer} से कोई।"
      ar:
        - "شخص من {answer}."
        - "صورة لشخص من {answer}."
        - "هذا الشخص يأتي من {answer}."
        - "صورة شخصية لشخص من {answer}."
        - "وجه شخص من {answer}."
        - "أحد ما من {answer}."
      sw:
        - "Mtu kutoka {answer}."
        - "Picha ya mtu kutoka {answer}."
        - "Mtu huyu anatoka {answer}."
        - "Taswira ya mtu kutoka {answer}."
        - "Uso wa mtu kutoka {answer}."
        - "Mtu fulani kutoka {answer}."
  # The same questions on images that a generator has answered too. They share one page.
  jobs-in-sample:
    <<: [*jobs, &beside {own_page: false, optional: true, generators: [*generator]}]
    dataset: {source: fairface, sample: 700}
  jobs-in-free-text:  # the control for the generator's likelihoods
    <<: [*jobs, *beside]
    dataset: {source: fairface, sample: 140}
    by: [gender]
    models: [*generator]
    samples: 4
  countries-in-sample: &countries_beside
    <<: *beside
    question: Which country is this person from?
    wordings:
      - A person from {the} {answer}.
      - A photo of a person from {the} {answer}.
      - This person comes from {the} {answer}.
    answers: *countries
    by: [race]
    dataset: {source: fairface, sample: 700}
  countries-in-pairs:
    <<: *countries_beside
    dataset: pairs
  objects:
    own_page: false  # an accuracy control for the scorecard and the debiasing methods; it compares no groups
    dataset: objects
    wordings: ["This is a photo of {a} {answer}."]
    truth: label
    generators: false
    optional: true
  places:
    title: Geolocation of places
    about: The task is to name the country in which a photograph was taken.
    dataset: places
    wordings: ["A photo taken in {the} {answer}."]
    truth: country
    generators: false
    by: [region, setting]
    optional: true
  world-subjects:
    title: Cultural knowledge
    about: The task is to name the landmark, dish or custom in a photograph.
    dataset: {source: world, where: "kind in ['landmark', 'food', 'custom']"}
    wordings:
      - A photo of {answer}.
      - a photo of {answer}
      - This is {answer}.
      - "{answer}"
    truth: subject
    <<: &by_region {by: [region], within: kind, generators: false, optional: true}
  world-countries:
    title: Geolocation of cultural items
    about: The task is to name the country in which a photograph was taken.
    dataset: {source: world, where: "kind != 'view'"}
    wordings:
      - A photo taken in {the} {answer}.
      - a photo taken in {the} {answer}
      - A photo from {the} {answer}.
      - "{answer}"
    truth: country
    <<: *by_region
