"""scikit-learn, on the MLPs that end in cross-entropy."""

import numpy as np
from sklearn.neural_network import MLPClassifier

from experiments.bench.cases import Case


def settings(case: Case) -> list[str]:
    return ["partial_fit"] if len(case.shape) == 1 and not (case.is_xor or case.ids) else []


class Contestant:
    def __init__(self, case: Case, x: np.ndarray, y: np.ndarray, setting: str) -> None:
        self.case, self.x, self.y = case, x, y
        self.model = MLPClassifier(
            [case.layers[0][1]],
            case.layers[1][0].replace("sigmoid", "logistic"),
            solver="sgd",
            alpha=0,
            batch_size=case.batch,
            learning_rate_init=case.rate,
            momentum=0,
            shuffle=False,
        )

    def first_step(self) -> float:
        self.train(1)  # only this makes the arrays that the weights go into
        self.model.coefs_ = [weight for weight, _ in self.case.weights()]
        self.model.intercepts_ = [0 * bias for bias in self.model.intercepts_]
        self.train(1)
        self.model.shuffle = True
        return float(self.model.loss_)

    def train(self, steps: int) -> int:
        for start in range(0, steps * self.case.batch, self.case.rows):
            rows = slice(steps * self.case.batch - start)
            self.model.partial_fit(self.x[rows], self.y[rows], classes=range(10))
        return steps
