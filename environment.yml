# From the top of a clone: micromamba create -f environment.yml (or conda env create).
# To measure with your own models, then run: pip install ".[models]"
name: vlm-culture
channels: [conda-forge]
dependencies:
  - python=3.14
  - pip
  - pip:
      - .
