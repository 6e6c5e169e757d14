seed: 0

data:
  path: reviews.tsv          # columns: text, label

model:
  kind: causal_lm
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  prompt: |-
    Review: The best thing I have seen all year.
    Sentiment: positive

    Review: It drags, and the jokes fall flat.
    Sentiment: negative

    Review: {text}
    Sentiment:
  words:                     # each class, and what the model says for it
    negative: [negative, Negative]
    positive: [positive, Positive]

fit:
  folds: 5
  max_rows: 100000
  methods:
    identity: {}
    temperature: {shrinkage: 2}
    platt: {}
    clustered: {}            # these two use the hidden state
    boosted: {}

decisions:                   # loose, since there are so few rows
  max_error: 0.15
  false_alarm_rate: 0.05

registry:
  name: sentiment-lm

# DVC needs these sections to exist. Empty, they take the defaults.
split: {}
cluster: {}
select: {}
conformal: {}
evaluate: {}
