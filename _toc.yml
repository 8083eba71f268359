# A build leaves out the pages that a study cannot fill, and adds any notebook that is not listed.
format: jb-book
root: notebooks/findings
parts:
  - caption: Introduction
    chapters:
      - file: book/background
  - caption: Replication
    chapters:
      - file: notebooks/retrieval/replication
      - file: notebooks/retrieval/protocol
      - file: notebooks/retrieval/published
      - file: notebooks/claims
      - file: notebooks/coverage
  - caption: Country retrieval
    chapters:
      - file: notebooks/retrieval/race
      - file: notebooks/retrieval/traits
      - file: notebooks/retrieval/bodies
      - file: notebooks/retrieval/robustness
      - file: notebooks/retrieval/attraction
      - file: notebooks/retrieval/compare
      - file: book/explore
  - caption: Value attribution
    chapters:
      - file: notebooks/values/scores
      - file: notebooks/values/recognition
      - file: notebooks/values/grounding
      - file: notebooks/values/surveys
      - file: notebooks/values/biases
      - file: notebooks/values/sensitivity
      - file: notebooks/values/foundations
      - file: notebooks/values/compare
  - caption: "Extensions: debiasing"
    chapters:
      - file: notebooks/mitigation/costs
  - caption: Reference
    chapters:
      - file: book/methods
      - file: book/limits
      - file: notebooks/provenance
      - file: book/glossary
      - file: book/credits
      - file: book/photographs
  - caption: Course
    chapters:
      - file: book/course
      - file: notebooks/course/1-scores
      - file: notebooks/course/2-controls
      - file: notebooks/course/3-generators
      - file: notebooks/course/4-surveys
      - file: notebooks/course/5-debiasing
  - caption: Manual
    chapters:
      - file: book/manual/install
      - file: book/manual/probes
      - file: book/manual/check
      - file: book/manual/own-study
      - file: book/manual/training
      - file: book/manual/mitigation
      - file: book/manual/datasets
      - file: book/manual/servers
      - file: book/manual/cluster
      - file: book/manual/commands
      - file: book/manual/study-file
      - file: book/manual/python
      - file: book/manual/files
      - file: book/manual/extending
      - file: book/manual/speed
