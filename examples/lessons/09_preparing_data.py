"""From a raw table to an unbiased score: clean the data, hold out a test set, preprocess inside
each fold, weight the classes, and evaluate on the test set once.
"""

import numpy as np
import pandas as pd
from sklearn import model_selection
from sklearn.metrics import recall_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import minmax_scale

from tinygrad_mlp.estimators import MLPClassifier, TablePreparer
from tinygrad_mlp.selection import Bootstrap, ClusterStratifiedKFold

rng, row_count = np.random.default_rng(0), 1000
table = pd.DataFrame(
    {
        "age": rng.uniform(20, 80, row_count).round(1),
        "smoker": rng.choice(["no", "yes"], row_count),
        "town": rng.choice(["north", "south", "west"], row_count),
        "weight": pd.Categorical.from_codes(
            rng.integers(3, size=row_count), ["low", "mid", "high"], True
        ),
        "country": "here",
    }
)
risk = (
    table.age / 15
    + (table.smoker == "yes")
    + table.weight.cat.codes / 2
    + rng.normal(0, 1, row_count)
)
table["ill"] = risk > risk.quantile(0.9)  # one row in ten
table.loc[rng.choice(row_count, 40), "age"] = np.nan

table = table.drop_duplicates()  # a duplicate could leak from the training set to the test set
x, x_test, y, y_test = model_selection.train_test_split(
    table.drop(columns="ill"), table.ill, test_size=0.25, stratify=table.ill, random_state=0
)

print("Scaled to a range, -5 -4 -2 3 5 becomes", minmax_scale([-5, -4, -2, 3, 5]))
preparer = TablePreparer().set_output(transform="pandas").fit(x)
print(f"\n{x.head(3)}\n\nbecomes\n\n{preparer.transform(x.head(3)).round(2).to_string()}\n")


def build_pipeline(class_weight):
    """Put TablePreparer in the pipeline, so it is fitted on each fold's training rows only."""
    network = MLPClassifier((4,), solver="rprop", class_weight=class_weight, random_state=0)
    return make_pipeline(TablePreparer(), network)


prepared = preparer.transform(x)  # only to find the clusters, which use no labels
splits = {
    "80/20": model_selection.StratifiedShuffleSplit(1, test_size=0.2, random_state=0),
    "5-fold": model_selection.KFold(5, shuffle=True, random_state=0),
    "stratified 5-fold": model_selection.StratifiedKFold(5, shuffle=True, random_state=0),
    "5-fold by cluster": list(ClusterStratifiedKFold(5, random_state=0).split(prepared, y)),
    "bootstrap": Bootstrap(5, random_state=0),
}  # model_selection.LeaveOneOut() is the limit of k-fold, for very small sets
print("split               balanced accuracy")
for name, cv in splits.items():
    scores = model_selection.cross_val_score(
        build_pipeline("balanced"), x, y, cv=cv, scoring="balanced_accuracy"
    )
    print(f"{name:19} {scores.mean():.2f}")

recalls = {}
print("\nclass_weight  test accuracy   recall of ill")
for class_weight in (None, "balanced"):
    predicted = build_pipeline(class_weight).fit(x, y).predict(x_test)
    recalls[class_weight] = recall_score(y_test, predicted)
    print(f"{class_weight!s:13} {(predicted == y_test).mean():13.0%} {recalls[class_weight]:15.0%}")
