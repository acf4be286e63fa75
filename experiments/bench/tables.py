"""The default recipe on a table, beside scikit-learn's linear model and gradient boosting.

All get the same held-out rows. The peers get pandas's reading of the file, with gaps filled,
numbers standardised and categories as 0s and 1s.
"""

import argparse

import numpy as np
import pandas as pd
from sklearn import compose, ensemble, impute, linear_model, pipeline, preprocessing

import jnn
from jnn.datasets import splits


def peers(table: pd.DataFrame, is_classes: bool) -> dict[str, pipeline.Pipeline]:
    numbers = list(table.select_dtypes("number"))
    words = [name for name in table if name not in numbers]
    scaled = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    coded = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    prepared = compose.make_column_transformer((scaled, numbers), (coded, words))
    models = linear_model.LinearRegression(), ensemble.HistGradientBoostingRegressor(random_state=0)
    if is_classes:
        boosting = ensemble.HistGradientBoostingClassifier(random_state=0)
        models = linear_model.LogisticRegression(max_iter=1000), boosting
    return {
        name: pipeline.make_pipeline(prepared, model)
        for name, model in zip(("linear", "boosting"), models, strict=True)
    }


def scores(path: str, target: str, seed: int) -> dict[str, float]:
    data = jnn.datasets.load(path, target, seed=seed)
    rows, is_classes = len(data.train[0]), data.task == "classification"
    recipe = jnn.recipes.recipe(data.preprocessing, rows)
    loss, optimizer = (
        jnn.recipes.loss_for(recipe.model, data.preprocessing),
        recipe.build_optimizer(rows),
    )
    run = jnn.fit(recipe.model, data.train, loss, optimizer, recipe.epochs, recipe.batch_size, seed)
    ours = jnn.Stored(recipe.model, run.params).metrics(data.test, data.preprocessing)
    found = {"jnn": ours["accuracy" if is_classes else "r2"]}

    table = pd.read_csv(path, na_values=" ").dropna(subset=target)
    x, y = table[list(data.preprocessing.columns)], table[target]
    strata = pd.factorize(y)[0] if is_classes else np.zeros(len(y), bool)
    kept, held = splits.drawn(strata, splits.TEST_SHARE, seed)
    for name, model in peers(x, is_classes).items():
        found[name] = model.fit(x.iloc[kept], y.iloc[kept]).score(x.iloc[held], y.iloc[held])
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.bench.tables", description=__doc__)
    parser.add_argument("path")
    parser.add_argument("target")
    options = parser.parse_args()
    found = pd.DataFrame(scores(options.path, options.target, seed) for seed in range(5))
    print(pd.concat([found, found.agg(["mean", "std"])]).round(4))


if __name__ == "__main__":
    main()
