"""Custom probes in the checkpoint fixtures. They use only the API of release 0.1.0."""

import numpy as np

import halluscope as hs


class NormProbe(hs.Probe):
    name = "norm"

    def features(self, model):
        return {"peak": hs.Feature(hs.Signal("resid_post", [0]), hs.Max())}

    def fit(self, data):
        x = data.values(self)["peak"][:, 0]
        self.direction = x[data.labels == 1].mean(0) - x[data.labels == 0].mean(0)
        self.notes = {"sizes": (1, np.arange(2)), 3: None, "nested": {"$tensor": "text"}}

    def score(self, values):
        return (values["peak"][:, 0] @ self.direction).tanh()


class TaggedLinearProbe(hs.LinearProbe):
    name = "tagged"

    def __init__(self):
        super().__init__()
        self.tag = "custom"
