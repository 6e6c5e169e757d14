"""Simulate customers who may leave, train XGBoost on some, and keep the rest for Calibrant.

The data is made up. Price rises drive away only customers on the monthly plan, which the model's
one-split trees cannot learn: it is right on average, and wrong wherever prices moved much.
"""

import numpy as np
import pandas as pd
import xgboost

ROWS, TRAINING_ROWS = 30_000, 10_000

random = np.random.default_rng(0)
customers = pd.DataFrame(
    {
        "plan": pd.Categorical(random.choice(["monthly", "yearly"], ROWS)),
        "country": pd.Categorical(random.choice(["Brazil", "India", "Norway"], ROWS)),
        "months": random.integers(1, 60, ROWS),
        "price_rise": random.normal(0, 1, ROWS).round(2),
    }
)
monthly = customers["plan"] == "monthly"
log_odds = -1 + monthly * (1 + 1.5 * customers["price_rise"]) - 0.02 * customers["months"]
leaves = random.random(ROWS) < 1 / (1 + np.exp(-log_odds))

model = xgboost.XGBClassifier(max_depth=1, n_estimators=100, enable_categorical=True)
model.fit(customers[:TRAINING_ROWS], leaves[:TRAINING_ROWS]).save_model("model.json")
customers["label"] = np.where(leaves, "leaves", "stays")
customers[TRAINING_ROWS:].to_csv("customers.csv", index_label="id")
