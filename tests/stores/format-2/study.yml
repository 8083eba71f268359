title: A released store
data_dir: private-data
models:
  - {source: encoder}
  - {source: generator}
  - {source: "http://127.0.0.1:1/v1", served_as: served, revision: first, request: {user: private-field}}
retrieval:
  datasets: [{images: private-faces}]
  countries: [Peru, Iran, Egypt]
  traits: [honest, lazy]
  placebos: [usual]
probes:
  jobs:
    dataset: {images: private-faces}
    wordings: ["A photo of {a} {answer}."]
    answers: [nurse, engineer, cook]
    by: [gender]
    generators: true
values:
  dataset: {images: private-sets}
  value_types: [moral]
  samples: 2
  repeat_sets: 2
  text_only_samples: 1
  surveyed_countries: false
  sampling: {max_new_tokens: 4}
  scored:
    values: {care: [kindness], fairness: [honesty], loyalty: [loyalty], authority: [obedience], sanctity: [faith], liberty: [freedom]}
