seed: 0

data:
  path: reviews.tsv          # columns: text, label

model:
  kind: transformers
  name: distilbert/distilbert-base-uncased-finetuned-sst-2-english

fit:
  folds: 5
  max_rows: 100000
  methods:
    identity: {}
    temperature: {shrinkage: 2}
    platt: {}
    clustered: {}

decisions:                   # loose, since there are so few rows
  max_error: 0.25
  false_alarm_rate: 0.05

registry:
  name: sentiment

# DVC needs these sections to exist. Empty, they take the defaults.
split: {}
cluster: {}
select: {}
conformal: {}
evaluate: {}
