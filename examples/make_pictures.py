"""Render the images in docs/images from the starter set: python examples/make_pictures.py"""

import argparse
from pathlib import Path

import halluscope as hs
from halluscope import plots

INCHES = 2.8  # 840 pixels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", help="the feature cache directory")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "images")
    options = parser.parse_args()

    model = hs.HookedModel("HuggingFaceTB/SmolLM2-135M-Instruct", cache=options.cache)
    train, test = hs.load_examples("starter").split(0.2, seed=0)
    detector = hs.Detector(model).fit(train)
    example = next(row for row in test if row.hallucinated and row.context)
    print(example.context, example.question, example.answer, sep="\n")
    figures = {
        "answer": detector.score(example).plot(),
        "truth-direction": detector.plot_truth_direction(test),
        "red-flags": detector.plot_red_flags(12),
    }
    for name, figure in figures.items():
        print(plots.save(figure, options.out / f"{name}.png", inches=INCHES))


if __name__ == "__main__":
    main()
