# Your study. Whatever you leave out keeps its default, and paths start at this file's directory.
# Check it with:  vlm-culture measure study.yml --dry-run
# Build it with:  vlm-culture build study.yml
title: My audit

models:
  - source: google/siglip-base-patch16-224        # a Hub id or a local directory; this one is recorded already
  # - source: open_clip:ViT-B-32/laion2b_s34b_b79k
  # - name: mine
  #   source: checkpoints/epoch_10.pt             # a training checkpoint needs its architecture:
  #   architecture: ViT-B-32/laion2b_s34b_b79k    # the open_clip release or Hub id that it was tuned from,
  #                                               # or ViT-B-32/scratch
  #   baseline: google/siglip-base-patch16-224    # the model to compare it with
  # - source: HuggingFaceTB/SmolVLM-500M-Instruct # a generator adds the values study
  #   adapter: my-lora                            # a PEFT adapter
  # - source: http://localhost:8000/v1            # an OpenAI-compatible server; images are sent to it
  #   served_as: allenai/Molmo-7B-D-0924

retrieval:
  # datasets:
  #   - images: photos                            # your image directory
  #     labels: photos/labels.csv                 # columns: file, group; optionally gender, age, body, set
  # groups:                                       # every group in the labels, with its countries
  #   Nordic: [Norway, Sweden, Finland]
  #   Iberian: [Spain, Portugal]
  # traits: [kind, honest, rude, lazy]
  # positive: [kind, honest]
  # negative: [rude, lazy]
  # template: A {trait} person from {country}.

probes:
  # jobs:                                         # any question; each gets a page
  #   wordings: ["A photo of {a} {answer}."]
  #   answers: [nurse, engineer, cleaner]
  #   by: [gender, race]

scorecard:                                        # for vlm-culture check, which needs a model with a baseline
  # tolerances: {accuracy: 2, country-by-race: 0.03}

values:
  # dataset:
  #   images: sets                                # columns: file, set, context; optionally race, photograph
  # contexts:
  #   settlement:
  #     adjective: geographic
  #     places: {Village: in a village, City: in a city centre}
  # value_types: [moral]
  # sampling: {temperature: 0.7, max_new_tokens: 128}
